-- bigkeys.sqlite
BEGIN TRANSACTION;
CREATE TABLE identities (id TEXT PRIMARY KEY, identity TEXT);
INSERT INTO "identities" VALUES('c715651e4d0a46238e5da5066a07e04d','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["53094371c75f5d8f1f4c78780828be082e667432"], "node_ids": [], "sentinels": [], "seen_at": 1798521803.491669}');
CREATE TABLE series (source TEXT, taken REAL, total INTEGER, sizes BLOB, PRIMARY KEY (source, taken));
INSERT INTO "series" VALUES('c715651e4d0a46238e5da5066a07e04d',1.798521803492323637e+09,64,X'789C8B8E36D05150CAC94F57D251303389D55188D635441688050089710813');
COMMIT;
PRAGMA user_version=3;
