-- Adds the status `waiting`. SQLite cannot alter a CHECK constraint, so the table is rebuilt.
-- This runs after 0002.sql, so any other change to `tasks` in format 2 must come below.
ALTER TABLE tasks RENAME TO tasks_format_1;
CREATE TABLE tasks (
    n {serial}{never_reused},
    id TEXT NOT NULL UNIQUE,
    key TEXT NOT NULL,
    agent TEXT NOT NULL,
    root_id TEXT NOT NULL,
    parent_id TEXT,
    created_at BIGINT NOT NULL,
    goal TEXT NOT NULL,
    status TEXT NOT NULL,
    ended_at BIGINT,
    owner TEXT,
    runnable INTEGER NOT NULL,
    recoveries INTEGER NOT NULL,
    version BIGINT NOT NULL,
    facts TEXT NOT NULL,
    ledger TEXT NOT NULL,
    CHECK ((ended_at IS NULL) = (status IN ('running', 'waiting', 'blocked', 'paused'))),
    CHECK (ended_at IS NULL OR (owner IS NULL AND runnable = 0))
);
INSERT INTO tasks SELECT * FROM tasks_format_1;
-- The highest number may belong to a pruned task, and must not be used again.
DELETE FROM sqlite_sequence WHERE name = 'tasks';
UPDATE sqlite_sequence SET name = 'tasks' WHERE name = 'tasks_format_1';
DROP TABLE tasks_format_1;
CREATE UNIQUE INDEX one_active_task ON tasks (key, agent) WHERE ended_at IS NULL;
CREATE INDEX tasks_by_key ON tasks (key, n);
CREATE INDEX tasks_by_agent ON tasks (agent, n);
CREATE INDEX tasks_by_status ON tasks (status, n);
CREATE INDEX setbacks_by_key ON tasks (key, status, n) WHERE status IN ('failed', 'aborted');
CREATE INDEX setbacks_by_agent ON tasks (agent, status, n) WHERE status IN ('failed', 'aborted');
CREATE INDEX subtasks_by_root ON tasks (root_id, n) WHERE parent_id IS NOT NULL;
CREATE INDEX owned_tasks ON tasks (owner) WHERE owner IS NOT NULL;
CREATE INDEX runnable_tasks ON tasks (runnable, agent, n) WHERE runnable = 1;
CREATE INDEX runnable_suspects ON tasks (runnable, n) WHERE runnable = 1 AND recoveries >= 2;

-- The first agent of a root task's conversation. NULL unless there has been a handoff.
ALTER TABLE tasks ADD COLUMN conversation TEXT;

-- The task of a deferred call has its own id here, so that it leaves its agent free for turns.
ALTER TABLE tasks ADD COLUMN slot TEXT NOT NULL DEFAULT '';
DROP INDEX one_active_task;
CREATE UNIQUE INDEX one_active_task ON tasks (key, agent, slot) WHERE ended_at IS NULL;
INSERT INTO account_keys (account, key)
SELECT account, key FROM (
    SELECT json_extract(facts, '$.account') AS account, key FROM tasks WHERE parent_id IS NULL
    UNION SELECT json_extract(assignment, '$.account'), key FROM messages
    UNION SELECT account, key FROM spend_by_key
) WHERE account <> '';

CREATE VIRTUAL TABLE task_text_index USING fts5 (
    words, content = 'task_texts', content_rowid = 'task', detail = none,
    tokenize = 'trigram case_sensitive 1'
);
CREATE TRIGGER task_text_added AFTER INSERT ON task_texts BEGIN
    INSERT INTO task_text_index (rowid, words) VALUES (new.task, new.words);
END;
CREATE TRIGGER task_text_changed AFTER UPDATE ON task_texts WHEN old.words <> new.words BEGIN
    INSERT INTO task_text_index (task_text_index, rowid, words)
    VALUES ('delete', old.task, old.words);
    INSERT INTO task_text_index (rowid, words) VALUES (new.task, new.words);
END;
CREATE TRIGGER task_text_removed AFTER DELETE ON task_texts BEGIN
    INSERT INTO task_text_index (task_text_index, rowid, words)
    VALUES ('delete', old.task, old.words);
END;
