-- posted.sqlite
BEGIN TRANSACTION;
CREATE TABLE posted (chat TEXT, server TEXT, code TEXT, severity TEXT, PRIMARY KEY (chat, server, code));
INSERT INTO "posted" VALUES('28ab3','sample:6379','not-hardened','warning');
COMMIT;
PRAGMA user_version=1;
