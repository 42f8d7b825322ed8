-- harden.sqlite
BEGIN TRANSACTION;
CREATE TABLE identities (id TEXT PRIMARY KEY, identity TEXT);
INSERT INTO "identities" VALUES('79bbfe26fedf4a9d87b5a6a3d1915700','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": [], "node_ids": [], "sentinels": [], "seen_at": 1798371220.446192}');
CREATE TABLE servers (server TEXT PRIMARY KEY, record TEXT);
INSERT INTO "servers" VALUES('79bbfe26fedf4a9d87b5a6a3d1915700','{"run_id": "RUN_ID", "unsaved": ["hz"], "unproven": [], "overridden": [], "undo": {"live": {"hz": ["10", "20"]}, "saved": {}, "files": {}, "rewritten": false, "complete": true, "runs": ["20261227-113340-339389"], "id": "fbd1304ce4ef4200bde6b0ccf1681c48"}, "at_restart": {}}');
CREATE TABLE undos (server TEXT, id TEXT, undo TEXT, PRIMARY KEY (server, id));
INSERT INTO "undos" VALUES('79bbfe26fedf4a9d87b5a6a3d1915700','fbd1304ce4ef4200bde6b0ccf1681c48','{"live": {"hz": ["10", "20"]}, "saved": {}, "files": {}, "rewritten": false, "complete": true, "runs": ["20261227-113340-339389"], "id": "fbd1304ce4ef4200bde6b0ccf1681c48"}');
COMMIT;
PRAGMA user_version=3;
