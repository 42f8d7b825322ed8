-- records.sqlite
BEGIN TRANSACTION;
CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, identity TEXT, written REAL, value TEXT);
INSERT INTO "records" VALUES(2,'copy:a883df2c67adde10','{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["cba5857494e61dac0183bca901615b31d98fbef3"], "node_ids": [], "sentinels": [], "seen_at": 1798522930.9746778}',1798522930.98275,'{"primaries": {"sample:6379": "RUN_ID"}, "addresses": ["sample:6379"], "replication_ids": ["cba5857494e61dac0183bca901615b31d98fbef3"], "node_ids": [], "sentinels": [], "seen_at": 1798522930.9671478}');
CREATE INDEX records_by_name ON records (name);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('records',2);
COMMIT;
PRAGMA user_version=1;
