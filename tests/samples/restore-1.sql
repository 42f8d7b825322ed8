-- restore.sqlite
BEGIN TRANSACTION;
CREATE TABLE restored (
    archive TEXT, db INTEGER, key BLOB, target TEXT,
    newest INTEGER, floor INTEGER, position INTEGER, in_flight INTEGER, length INTEGER, created INTEGER, done INTEGER,
    PRIMARY KEY (archive, db, key, target)
);
INSERT INTO "restored" VALUES('2026-12-25T18:19:28.225221+00:00',0,X'6C6F67','sample:6379',1,0,7,0,3,0,1);
CREATE TABLE targets (target TEXT, name TEXT, PRIMARY KEY (target, name));
INSERT INTO "targets" VALUES('sample:6379','sample:6379');
COMMIT;
PRAGMA user_version=1;
