-- slowlog.sqlite
BEGIN TRANSACTION;
CREATE TABLE cursors (
    server TEXT, purpose TEXT, run_id TEXT, last_id INTEGER, file TEXT, offset INTEGER, PRIMARY KEY (server, purpose)
);
INSERT INTO "cursors" VALUES('sample:6379','shipped','RUN_ID',1,NULL,NULL);
INSERT INTO "cursors" VALUES('sample:6379','seen','RUN_ID',1,NULL,NULL);
COMMIT;
PRAGMA user_version=1;
