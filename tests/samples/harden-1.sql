-- harden.sqlite
BEGIN TRANSACTION;
CREATE TABLE servers (server TEXT PRIMARY KEY, record TEXT);
INSERT INTO "servers" VALUES('sample:6379','{"run_id": "RUN_ID", "unsaved": ["hz", "latency-monitor-threshold", "lazyfree-lazy-eviction", "lazyfree-lazy-expire", "lazyfree-lazy-server-del", "lazyfree-lazy-user-del", "lazyfree-lazy-user-flush", "replica-lazy-flush", "slowlog-log-slower-than", "slowlog-max-len"], "unproven": [], "overridden": [], "undo": {"live": {"lazyfree-lazy-eviction": ["no", "yes"], "lazyfree-lazy-expire": ["no", "yes"], "lazyfree-lazy-server-del": ["no", "yes"], "lazyfree-lazy-user-del": ["no", "yes"], "lazyfree-lazy-user-flush": ["no", "yes"], "replica-lazy-flush": ["no", "yes"], "slowlog-log-slower-than": ["10000", "5000"], "slowlog-max-len": ["128", "1024"], "latency-monitor-threshold": ["0", "25"], "hz": ["10", "20"]}, "saved": {}, "files": {}, "rewritten": false, "complete": true}}');
COMMIT;
PRAGMA user_version=1;
