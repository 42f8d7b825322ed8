-- split/65aea784f58f421e-6ddedcefc155e4ec.sqlite
BEGIN TRANSACTION;
CREATE TABLE earlier (key BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE fields (
    id INTEGER PRIMARY KEY, field BLOB UNIQUE, source INTEGER, expires_at INTEGER, written INTEGER,
    previous INTEGER, status INTEGER
);
CREATE TABLE marks (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE owned (key BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE pages (names BLOB, numbers BLOB, confirmed INTEGER);
INSERT INTO "pages" VALUES(X'3132',X'00000000000000010000000000000001E70FA30ADA9EDC2C7C31C2AE4CC599160000000000000000000000000000000057E62EA4B877F448B86C33A179B03963',1);
CREATE TABLE split (about TEXT);
INSERT INTO "split" VALUES('{"stage": "copying", "options": {"deploy": "switch", "type": "hash", "separator": ":", "buckets": 0, "into": "user:*", "layout": "json"}, "identity": {"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["f35db3978084ba63e11fc98fa38421e54b244639"], "node_ids": [], "sentinels": [], "seen_at": 1798522915.2334142}, "restarted": false, "most_fields": 2, "expires_at": null, "copied": true, "stream": null}');
COMMIT;
PRAGMA user_version=5;
