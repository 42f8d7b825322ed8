-- records.sqlite
BEGIN TRANSACTION;
CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, identity TEXT, written REAL, value TEXT);
INSERT INTO "records" VALUES(1,'harden-undo:37b7b7cd17c148bfb01a9d2248f61b23','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": [], "node_ids": [], "sentinels": [], "seen_at": 1798689302.3383336}',1.79868930233929443362e+09,'{"live": {"user app": ["KEYS FLUSHALL FLUSHDB", "no KEYS, FLUSHALL or FLUSHDB"]}, "saved": {}, "files": {}, "guarded": {"user app": ["sanitize-payload", "~*", "&*", "+@all", "-keys", "-flushall", "-flushdb"]}, "rewritten": false, "complete": true, "runs": ["20261231-035502-8eaf25"], "id": "37b7b7cd17c148bfb01a9d2248f61b23"}');
INSERT INTO "records" VALUES(2,'harden','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": [], "node_ids": [], "sentinels": [], "seen_at": 1798689302.3515222}',1.79868930235374951355e+09,'{"run_id": "RUN_ID", "unsaved": ["user app"], "unproven": [], "overridden": [], "undo": {"live": {"user app": ["KEYS FLUSHALL FLUSHDB", "no KEYS, FLUSHALL or FLUSHDB"]}, "saved": {}, "files": {}, "guarded": {"user app": ["sanitize-payload", "~*", "&*", "+@all", "-keys", "-flushall", "-flushdb"]}, "rewritten": false, "complete": true, "runs": ["20261231-035502-8eaf25"], "id": "37b7b7cd17c148bfb01a9d2248f61b23"}, "at_restart": {}}');
CREATE INDEX records_by_name ON records (name);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('records',2);
COMMIT;
PRAGMA user_version=1;
