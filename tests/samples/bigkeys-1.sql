-- bigkeys.sqlite
BEGIN TRANSACTION;
CREATE TABLE reports (source TEXT PRIMARY KEY, taken REAL);
INSERT INTO "reports" VALUES('sample:6379',1.79822276826814126966e+09);
CREATE TABLE sizes (source TEXT, db INTEGER, name BLOB, size INTEGER, PRIMARY KEY (source, db, name));
INSERT INTO "sizes" VALUES('sample:6379',0,X'6C6F67',80);
INSERT INTO "sizes" VALUES('sample:6379',-1,X'6C6F67',80);
COMMIT;
PRAGMA user_version=1;
