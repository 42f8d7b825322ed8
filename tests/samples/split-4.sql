-- split/65aea784f58f421e-6ddedcefc155e4ec.sqlite
BEGIN TRANSACTION;
CREATE TABLE earlier (key BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE fields (
    id INTEGER PRIMARY KEY, field BLOB UNIQUE, source INTEGER, expires_at INTEGER, written INTEGER,
    previous INTEGER, status INTEGER
);
INSERT INTO "fields" VALUES(1,X'31',-1797038459284693972,NULL,6333801210947564616,NULL,0);
INSERT INTO "fields" VALUES(2,X'32',8949147988430002454,NULL,-5157690704621717149,NULL,0);
CREATE TABLE fresh (field BLOB, source INTEGER, expires_at INTEGER, written INTEGER);
CREATE TABLE marks (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE owned (key BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE split (about TEXT);
INSERT INTO "split" VALUES('{"stage": "copying", "options": {"deploy": "switch", "type": "hash", "separator": ":", "buckets": 0, "into": "user:*", "layout": "json"}, "identity": {"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["f35db3978084ba63e11fc98fa38421e54b244639"], "node_ids": [], "sentinels": [], "seen_at": 1798522910.0593002}, "restarted": false, "most_fields": 2, "expires_at": null, "confirmed": 0, "copied": true, "stream": null}');
COMMIT;
PRAGMA user_version=4;
