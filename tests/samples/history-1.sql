-- history.sqlite
BEGIN TRANSACTION;
CREATE TABLE results (run TEXT, task TEXT, host TEXT, status TEXT, message TEXT, counts TEXT);
INSERT INTO "results" VALUES('20261227-113340-99f8f0','expire','sample:6379','changed','gave 2 keys a TTL','{"keys": 2}');
CREATE TABLE runs (
    id TEXT PRIMARY KEY, started REAL, who TEXT, command TEXT, fleet TEXT, ended REAL, exit_code INTEGER, error TEXT
);
INSERT INTO "runs" VALUES('20261227-113340-99f8f0',1.79837122021002411846e+09,'ops@bastion','remedis expire --match ''[ab]'' --ttl 20000d --url redis://sample:6379 --yes','{"url": ["redis://sample:6379"]}',1.79837122024738216407e+09,0,'');
CREATE TABLE ttls (run TEXT, host TEXT, db INTEGER, slack_ms INTEGER, expiries BLOB);
INSERT INTO "ttls" VALUES('20261227-113340-99f8f0','sample:6379',0,0,X'78018B8E564A52D251504A548AD5518836363532333637343232303231D05140E1C6C60200D8FA0982');
CREATE TABLE undo_records (run TEXT, task TEXT, host TEXT, selected TEXT, identity TEXT, kind TEXT, detail TEXT);
INSERT INTO "undo_records" VALUES('20261227-113340-99f8f0','expire','sample:6379','["sample:6379"]','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["3185d3c8e5f49daaf9969941286681376e3f9ee1"], "node_ids": [], "sentinels": [], "seen_at": 1798371220.2388518}','ttls','');
CREATE INDEX runs_by_start ON runs (started);
CREATE INDEX results_by_run ON results (run);
CREATE INDEX undo_records_by_run ON undo_records (run);
CREATE INDEX ttls_by_run ON ttls (run, host, db);
COMMIT;
PRAGMA user_version=1;
