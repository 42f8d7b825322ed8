-- history.sqlite
BEGIN TRANSACTION;
CREATE TABLE results (run TEXT, task TEXT, host TEXT, status TEXT, message TEXT, counts TEXT);
INSERT INTO "results" VALUES('20261229-052323-06d46e','expire','sample:6379','changed','shortened the TTL of 1 key','{"keys": 1, "shortened_keys": 1}');
CREATE TABLE runs (
    id TEXT PRIMARY KEY, started REAL, who TEXT, command TEXT, fleet TEXT, ended REAL, exit_code INTEGER, error TEXT
);
INSERT INTO "runs" VALUES('20261229-052323-06d46e',1.79852180321362662318e+09,'ops@bastion','remedis expire --key a --ttl 20000d --cap --url redis://sample:6379 --yes','{"url": ["redis://sample:6379"]}',1.79852180327427434917e+09,0,'');
CREATE TABLE ttls (run TEXT, host TEXT, db INTEGER, slack_ms INTEGER, expiries BLOB, earlier BLOB);
INSERT INTO "ttls" VALUES('20261229-052323-06d46e','sample:6379',0,0,X'78018B8E564A548AD5518836363532333532B430303632338C8D050048CC05B6',X'78018B36313430323131B130008158001A400344');
CREATE TABLE undo_records (run TEXT, task TEXT, host TEXT, selected TEXT, identity TEXT, kind TEXT, detail TEXT);
INSERT INTO "undo_records" VALUES('20261229-052323-06d46e','expire','sample:6379','["sample:6379"]','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["53094371c75f5d8f1f4c78780828be082e667432"], "node_ids": [], "sentinels": [], "seen_at": 1798521803.256516}','ttls','');
CREATE INDEX runs_by_start ON runs (started);
CREATE INDEX results_by_run ON results (run);
CREATE INDEX undo_records_by_run ON undo_records (run);
CREATE INDEX ttls_by_run ON ttls (run, host, db);
COMMIT;
PRAGMA user_version=2;
