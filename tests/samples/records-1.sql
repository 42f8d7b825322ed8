-- records.sqlite
BEGIN TRANSACTION;
CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, identity TEXT, written REAL, value TEXT);
INSERT INTO "records" VALUES(1,'harden-undo:2384a9bbbcbc441cb854917360e1352f','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": [], "node_ids": [], "sentinels": [], "seen_at": 1798519843.1907651}',1.79851984319265842436e+09,'{"live": {"hz": ["10", "20"]}, "saved": {}, "files": {}, "rewritten": false, "complete": true, "runs": ["20261229-045043-43a1e5"], "id": "2384a9bbbcbc441cb854917360e1352f"}');
INSERT INTO "records" VALUES(2,'harden','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": [], "node_ids": [], "sentinels": [], "seen_at": 1798519843.200527}',1.79851984320269823068e+09,'{"run_id": "RUN_ID", "unsaved": ["hz"], "unproven": [], "overridden": [], "undo": {"live": {"hz": ["10", "20"]}, "saved": {}, "files": {}, "rewritten": false, "complete": true, "runs": ["20261229-045043-43a1e5"], "id": "2384a9bbbcbc441cb854917360e1352f"}, "at_restart": {}}');
CREATE INDEX records_by_name ON records (name);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('records',2);
COMMIT;
PRAGMA user_version=1;
