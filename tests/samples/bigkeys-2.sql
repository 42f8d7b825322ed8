-- bigkeys.sqlite
BEGIN TRANSACTION;
CREATE TABLE identities (id TEXT PRIMARY KEY, identity TEXT);
INSERT INTO "identities" VALUES('f83d5133710542a6befa70e1860f259b','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["023ed59ff16bc2b4e52591f4990698e06551da81"], "node_ids": [], "sentinels": [], "seen_at": 1798530119.8576646}');
CREATE TABLE reports (source TEXT PRIMARY KEY, taken REAL);
INSERT INTO "reports" VALUES('f83d5133710542a6befa70e1860f259b',1.79853011985840582844e+09);
CREATE TABLE sizes (source TEXT, db INTEGER, name BLOB, size INTEGER, PRIMARY KEY (source, db, name));
INSERT INTO "sizes" VALUES('f83d5133710542a6befa70e1860f259b',0,X'6C6F67',137);
INSERT INTO "sizes" VALUES('f83d5133710542a6befa70e1860f259b',-1,X'6C6F67',137);
COMMIT;
PRAGMA user_version=2;
