-- borrowed.sqlite
BEGIN TRANSACTION;
CREATE TABLE borrowed (server TEXT, task TEXT, settings TEXT, PRIMARY KEY (server, task));
INSERT INTO "borrowed" VALUES('7026b5cf7814434c9175a962f027b7ac','reclaim','{"active-defrag-cycle-min": ["1", "25"]}');
CREATE TABLE identities (id TEXT PRIMARY KEY, identity TEXT);
INSERT INTO "identities" VALUES('7026b5cf7814434c9175a962f027b7ac','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": [], "node_ids": [], "sentinels": [], "seen_at": 1798371220.5268433}');
COMMIT;
PRAGMA user_version=2;
