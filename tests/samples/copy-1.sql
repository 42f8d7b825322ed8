-- copy/a883df2c67adde10.sqlite
BEGIN TRANSACTION;
CREATE TABLE copied (
    db INTEGER, to_db INTEGER, key BLOB, written INTEGER, previous INTEGER, expires_at INTEGER, stream_groups INTEGER,
    PRIMARY KEY (db, to_db, key)
) WITHOUT ROWID;
INSERT INTO "copied" VALUES(0,1,X'61',1030389530501545804,NULL,0,0);
INSERT INTO "copied" VALUES(0,1,X'62',3694230172921804610,NULL,0,0);
CREATE TABLE state (about TEXT);
INSERT INTO "state" VALUES('{"positions": [], "valid_for": "[{\"match\": [\"*\"], \"to\": \"redis://sample:6379\", \"to_db\": 1, \"follow\": true}, 0, [\"RUN_ID\"]]"}');
COMMIT;
PRAGMA user_version=1;
