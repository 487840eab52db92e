BEGIN TRANSACTION;
CREATE TABLE accounts (key BLOB NOT NULL, period TEXT NOT NULL, kept_until INTEGER NOT NULL,
    cost INTEGER NOT NULL, tokens INTEGER NOT NULL, llm_calls INTEGER NOT NULL, estimated_cost INTEGER NOT NULL, estimated_tokens INTEGER NOT NULL, estimated_llm_calls INTEGER NOT NULL, holds TEXT NOT NULL, UNIQUE (key, period));
INSERT INTO "accounts" VALUES(X'61636D6520C3A9','2031-05-04',1935709200,192670,110,2,193081,113,1,'{"88561712e8e5216a": [193081, 113, 1, 1935655800]}');
CREATE INDEX accounts_by_age ON accounts (kept_until);
COMMIT;
PRAGMA application_id = 1702257265;
PRAGMA user_version = 1;
