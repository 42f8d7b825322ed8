-- rebalance.sqlite
BEGIN TRANSACTION;
CREATE TABLE unfinished (node TEXT PRIMARY KEY, record TEXT);
INSERT INTO "unfinished" VALUES('NODE_ID','{"ranges": [[3, 1026]], "stats_turned_on": []}');
COMMIT;
PRAGMA user_version=1;
