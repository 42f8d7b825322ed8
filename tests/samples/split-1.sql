-- split/65aea784f58f421e-10c1b50a.sqlite
BEGIN TRANSACTION;
CREATE TABLE fields (
    id INTEGER PRIMARY KEY, field BLOB UNIQUE, source INTEGER, expires_at INTEGER, written INTEGER,
    previous INTEGER, status INTEGER
);
INSERT INTO "fields" VALUES(1,X'31',-1797038459284693972,NULL,6333801210947564616,NULL,0);
INSERT INTO "fields" VALUES(2,X'32',8949147988430002454,NULL,-5157690704621717149,NULL,0);
CREATE TABLE fresh (field BLOB, source INTEGER, expires_at INTEGER, written INTEGER);
CREATE TABLE owned (key BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE split (about TEXT);
INSERT INTO "split" VALUES('{"stage": "copying", "options": {"separator": ":", "buckets": 0, "into": "user:*", "layout": "json"}, "servers": ["sample:6379"], "run_ids": {"sample:6379": "RUN_ID"}, "restarted": false, "expires_at": null, "confirmed": 0}');
COMMIT;
PRAGMA user_version=1;
