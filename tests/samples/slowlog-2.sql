-- slowlog.sqlite
BEGIN TRANSACTION;
CREATE TABLE cursors (
    server TEXT, purpose TEXT, run_id TEXT, last_id INTEGER, file TEXT, offset INTEGER, PRIMARY KEY (server, purpose)
);
INSERT INTO "cursors" VALUES('ba39eeaa12d44bc99dfbf8fc80d8f227','shipped','RUN_ID',5,NULL,NULL);
INSERT INTO "cursors" VALUES('ba39eeaa12d44bc99dfbf8fc80d8f227','seen','RUN_ID',5,NULL,NULL);
CREATE TABLE identities (id TEXT PRIMARY KEY, identity TEXT);
INSERT INTO "identities" VALUES('ba39eeaa12d44bc99dfbf8fc80d8f227','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": [], "node_ids": [], "sentinels": [], "seen_at": 1798530130.391333}');
COMMIT;
PRAGMA user_version=2;
