-- restore.sqlite
BEGIN TRANSACTION;
CREATE TABLE identities (id TEXT PRIMARY KEY, identity TEXT);
INSERT INTO "identities" VALUES('6e9f4a946bec4de8a6ec1baeea9cca58','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["023ed59ff16bc2b4e52591f4990698e06551da81"], "node_ids": [], "sentinels": [], "seen_at": 1798530125.4546573}');
CREATE TABLE restored (
    archive TEXT, db INTEGER, key BLOB, target TEXT, newest INTEGER, floor INTEGER, position INTEGER,
    in_flight INTEGER, length INTEGER, created INTEGER, done INTEGER, run_id TEXT DEFAULT '', base INTEGER, PRIMARY KEY (archive, db, key, target)
);
INSERT INTO "restored" VALUES('2026-12-25T18:19:28.225221+00:00',0,X'6C6F67','6e9f4a946bec4de8a6ec1baeea9cca58',1,0,7,0,3,0,1,'RUN_ID',3);
CREATE TABLE targets (target TEXT, name TEXT, PRIMARY KEY (target, name));
COMMIT;
PRAGMA user_version=2;
