-- roles.sqlite
BEGIN TRANSACTION;
CREATE TABLE identities (id TEXT PRIMARY KEY, identity TEXT);
INSERT INTO "identities" VALUES('b7b4c9719e044146b07114e76a0c3e00','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": [], "node_ids": [], "sentinels": [], "seen_at": 1798371220.533282}');
CREATE TABLE notes (server TEXT, name TEXT, written REAL, value TEXT, PRIMARY KEY (server, name));
INSERT INTO "notes" VALUES('b7b4c9719e044146b07114e76a0c3e00','restart',4102444800.0,'["0000000000000000000000000000000000000000", true, 0.0]');
COMMIT;
PRAGMA user_version=2;
