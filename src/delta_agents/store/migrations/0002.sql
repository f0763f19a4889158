-- Format 2. The conventions of format 1 apply.

-- A conversation is the root tasks of one agent and key. It has a row here only once it has been
-- compacted, replaced or cleared. Its turns are the imported ones and the tasks after `start_after`.
CREATE TABLE conversations (
    key TEXT NOT NULL,
    agent TEXT NOT NULL,
    start_after BIGINT NOT NULL,
    revision TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    imported_count BIGINT NOT NULL,
    compaction TEXT NOT NULL,
    imported TEXT NOT NULL,
    PRIMARY KEY (key, agent)
);

-- An upper bound, from reported usage, on the tokens of a model's instructions and tools.
CREATE TABLE prefix_usage (
    digest TEXT PRIMARY KEY,
    input_tokens BIGINT NOT NULL,
    measured_at BIGINT NOT NULL
){clustered};

-- Models that once billed more input than was estimated, and get no further estimates.
CREATE TABLE underestimated_models (
    digest TEXT PRIMARY KEY
){clustered};

-- What one key's calls have shown of an action. `sample` is its input to the cross-key estimate.
CREATE TABLE key_experience (
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    observations BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    data TEXT NOT NULL,
    sample TEXT NOT NULL,
    PRIMARY KEY (key, name)
){clustered};
CREATE INDEX recent_key_experience ON key_experience (name, updated_at, key);

-- Format 1 mixed the calls of all keys, so its rows are valid only in a store that has no keys.
INSERT INTO key_experience (key, name, observations, updated_at, data, sample)
SELECT '', name, observations, 0, data, 'null' FROM experience
WHERE NOT EXISTS (SELECT 1 FROM spend_by_key WHERE key <> '');
DROP TABLE experience;
-- The ceilings that each engine declares. `accounts` has the lowest among the live ones.
CREATE TABLE account_declarations (
    engine TEXT NOT NULL,
    name TEXT NOT NULL,
    period TEXT NOT NULL,
    budget TEXT NOT NULL,
    parent TEXT,
    options TEXT NOT NULL,
    PRIMARY KEY (engine, name)
){clustered};
CREATE INDEX open_unknown_outcomes_by_key ON unknown_outcomes (key, action) WHERE state = 'unknown';

-- A row lasts from the resolution of an unknown outcome until a request to `agent`'s model has it.
CREATE TABLE resolution_notices (
    n {serial},
    key TEXT NOT NULL,
    unknown_id TEXT NOT NULL,
    agent TEXT NOT NULL,
    tree TEXT NOT NULL,
    for_conversation INTEGER NOT NULL,
    action TEXT NOT NULL,
    happened INTEGER NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX resolution_notices_by_key ON resolution_notices (key, agent);
CREATE INDEX resolution_notices_by_tree ON resolution_notices (tree);

-- Waits that a time or a topic ends. `target_id` is a task, or a goal that has a start time.
CREATE TABLE waits (
    n {serial}{never_reused},
    target_id TEXT NOT NULL UNIQUE,
    key TEXT NOT NULL,
    topic TEXT,
    topic_rank BIGINT NOT NULL,
    due_at BIGINT
);
CREATE INDEX waits_by_due_at ON waits (due_at, n) WHERE due_at IS NOT NULL;
CREATE INDEX waits_by_topic ON waits (topic, topic_rank, n) WHERE topic IS NOT NULL;

-- A row lasts until the topic has no wait whose `n` is in the range.
CREATE TABLE topic_notifications (
    n {serial}{never_reused},
    topic TEXT NOT NULL,
    first_wait BIGINT NOT NULL,
    last_wait BIGINT NOT NULL
);
CREATE INDEX topic_notifications_by_topic ON topic_notifications (topic, last_wait);
-- The part of `tokens` and `money` that was charged for model requests with no reported usage.
ALTER TABLE spend ADD COLUMN unconfirmed_tokens BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spend ADD COLUMN unconfirmed_money TEXT NOT NULL DEFAULT '0';
ALTER TABLE spend_by_key ADD COLUMN unconfirmed_tokens BIGINT NOT NULL DEFAULT 0;
ALTER TABLE spend_by_key ADD COLUMN unconfirmed_money TEXT NOT NULL DEFAULT '0';
CREATE INDEX spend_by_account ON spend (account);

-- `payload` is NULL once the signal is consumed. `tree` is a goal's id until that goal starts.
CREATE TABLE signals (
    n {serial}{never_reused},
    key TEXT NOT NULL,
    tree TEXT NOT NULL,
    subtask_id TEXT NOT NULL,
    name TEXT NOT NULL,
    payload TEXT,
    created_at BIGINT NOT NULL,
    idempotency_key TEXT,
    fingerprint TEXT NOT NULL
);
CREATE UNIQUE INDEX signals_by_tree ON signals (tree, name, idempotency_key);
CREATE INDEX external_messages ON messages (key, n) WHERE sender IS NULL;

-- The task that stored a memory, whose trusted sources vouch for the values in it.
ALTER TABLE memories ADD COLUMN task_id TEXT;
-- `period` is '' for an account that never resets. A member of a family has its name in `family`,
-- and takes every term from it. `options` has the time zone and the thresholds.
ALTER TABLE accounts ADD COLUMN parent TEXT;
ALTER TABLE accounts ADD COLUMN options TEXT NOT NULL DEFAULT '["UTC",[]]';
ALTER TABLE accounts ADD COLUMN is_family INTEGER NOT NULL DEFAULT 0;
ALTER TABLE accounts ADD COLUMN family TEXT;
ALTER TABLE accounts ADD COLUMN budget_override TEXT;
ALTER TABLE accounts ADD COLUMN closed_at BIGINT;
CREATE INDEX account_families ON accounts (is_family) WHERE is_family = 1;
CREATE INDEX accounts_by_family ON accounts (family, name) WHERE family IS NOT NULL;
CREATE INDEX named_accounts ON accounts (name) WHERE family IS NULL;
CREATE INDEX accounts_by_parent ON accounts (parent, name) WHERE parent IS NOT NULL;
ALTER TABLE account_periods ADD COLUMN credit TEXT NOT NULL DEFAULT '{{}}';
ALTER TABLE account_periods ADD COLUMN unconfirmed TEXT NOT NULL DEFAULT '{{}}';
ALTER TABLE account_periods ADD COLUMN notified_percent INTEGER NOT NULL DEFAULT 0;

-- Who created, changed, topped up, closed or reopened an account at run time.
CREATE TABLE account_changes (
    n {serial}{never_reused},
    account TEXT NOT NULL,
    kind TEXT NOT NULL,
    changed_at BIGINT NOT NULL,
    changed_by TEXT,
    idempotency_key TEXT,
    details TEXT NOT NULL,
    UNIQUE (account, idempotency_key)
);
CREATE INDEX account_changes_by_account ON account_changes (account, n);

-- A row lasts from when a task starts to wait for funds until it holds them or stops.
CREATE TABLE fund_requests (
    task_id TEXT NOT NULL,
    account TEXT NOT NULL,
    queue_rank BIGINT NOT NULL,
    root_id TEXT NOT NULL,
    required TEXT NOT NULL,
    retained TEXT NOT NULL,
    is_blocked INTEGER NOT NULL,
    PRIMARY KEY (task_id, account)
){clustered};
CREATE INDEX fund_requests_by_account ON fund_requests (account, queue_rank, task_id);

-- `active_agent` takes the goals that are sent to `agent`. The row lasts until it hands back.
CREATE TABLE handoffs (
    key TEXT NOT NULL,
    agent TEXT NOT NULL,
    active_agent TEXT NOT NULL,
    PRIMARY KEY (key, agent),
    CHECK (active_agent <> agent)
){clustered};

-- Recurring goals. `id` is the `target_id` of a row in `waits` that is due at `next_at`.
CREATE TABLE schedules (
    n {serial}{never_reused},
    id TEXT NOT NULL UNIQUE,
    key TEXT NOT NULL,
    name TEXT NOT NULL,
    timing TEXT NOT NULL,
    task_spec TEXT NOT NULL,
    next_at BIGINT NOT NULL,
    last_at BIGINT,
    last_goal_id TEXT,
    skip_count BIGINT NOT NULL,
    skip_reason TEXT
);
CREATE UNIQUE INDEX schedules_by_name ON schedules (key, name);
-- The conversation state of a key: a JSON object of the fields that have been written.
CREATE TABLE conversation_states (
    key TEXT PRIMARY KEY,
    updated_at BIGINT NOT NULL,
    fields TEXT NOT NULL
);

-- The distinct words of a task's goal, call arguments and answer, case-folded, for search.
-- `words` has one character per UTF-8 byte. `version` is the task's when they were collected.
CREATE TABLE task_texts (
    task {serial},
    version BIGINT NOT NULL,
    account TEXT NOT NULL,
    words TEXT NOT NULL
);
CREATE INDEX task_texts_by_account ON task_texts (account) WHERE account <> '';
-- The instructions and tools of model requests, once each. `key` and `tree` are empty unless the
-- text may be private to that key, or to that tree of tasks.
CREATE TABLE prompts (
    key TEXT NOT NULL,
    tree TEXT NOT NULL,
    digest TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (key, tree, digest)
);
-- A row for each model endpoint that has answered or failed. `id` is a digest.
CREATE TABLE endpoints (
    id TEXT PRIMARY KEY,
    has_answered INTEGER NOT NULL,
    is_restricted INTEGER NOT NULL,
    state TEXT
){clustered};

-- The tasks that wait to send a request. A row lasts until its task is admitted to any endpoint.
CREATE TABLE endpoint_queue (
    n {serial},
    endpoint TEXT NOT NULL,
    task_id TEXT NOT NULL,
    key TEXT NOT NULL,
    is_interactive INTEGER NOT NULL,
    turn BIGINT NOT NULL,
    tokens BIGINT NOT NULL,
    woken_at BIGINT,
    UNIQUE (task_id, endpoint)
);
CREATE INDEX endpoint_queue_by_turn ON endpoint_queue (endpoint, is_interactive, turn, n)
    WHERE woken_at IS NULL;
CREATE INDEX endpoint_queue_by_key ON endpoint_queue (key, endpoint, turn);
CREATE INDEX woken_requests ON endpoint_queue (endpoint, woken_at) WHERE woken_at IS NOT NULL;
-- A batch's ceiling is the account whose name is its id. `account` is that account's parent.
-- A batch's rows change only under its lock, which keeps the counts equal to its items' states.
CREATE TABLE batches (
    n {serial}{never_reused},
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    key TEXT NOT NULL,
    account TEXT NOT NULL,
    agent TEXT NOT NULL,
    created_by TEXT,
    created_at BIGINT NOT NULL,
    concurrency BIGINT NOT NULL,
    state TEXT NOT NULL,
    code TEXT,
    is_loading INTEGER NOT NULL,
    next_index BIGINT NOT NULL,
    last_end_order BIGINT NOT NULL,
    completed_spent TEXT NOT NULL,
    queued BIGINT NOT NULL,
    running BIGINT NOT NULL,
    completed BIGINT NOT NULL,
    failed BIGINT NOT NULL,
    aborted BIGINT NOT NULL
);
CREATE INDEX unfinished_batches ON batches (n) WHERE queued + running > 0;

-- `account` is the batch's id. `task_spec` and `files` last until the item's task starts.
-- `key` is '' once the item is erased. Its `fingerprint` stays, so that it never runs again.
CREATE TABLE batch_items (
    account TEXT NOT NULL,
    item_index BIGINT NOT NULL,
    key TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    label TEXT,
    state TEXT NOT NULL,
    task_id TEXT,
    end_order BIGINT,
    task_spec TEXT,
    files TEXT,
    PRIMARY KEY (account, item_index)
);
CREATE UNIQUE INDEX batch_items_by_fingerprint ON batch_items (fingerprint, account);
CREATE INDEX batch_items_by_state ON batch_items (account, state, item_index);
CREATE INDEX batch_items_by_end_order ON batch_items (account, end_order) WHERE end_order IS NOT NULL;
CREATE INDEX batch_items_by_key ON batch_items (key);
-- The keys whose goals have named an account. It outlasts pruning, as a key's memories do.
-- `account` is '' only for a key whose spend rows with no account have been folded.
CREATE TABLE account_keys (
    account TEXT NOT NULL,
    key TEXT NOT NULL,
    PRIMARY KEY (account, key)
){clustered};
CREATE INDEX account_keys_by_key ON account_keys (key);
CREATE INDEX key_spend_by_account ON spend_by_key (account) WHERE account <> '';
CREATE INDEX batches_by_key ON batches (key);

-- Streams that follow a tree from another process. A reader renews `expires_at` while it lives.
CREATE TABLE stream_readers (
    id TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    root_id TEXT NOT NULL,
    engine_id TEXT NOT NULL,
    expires_at BIGINT NOT NULL
);
CREATE INDEX stream_readers_by_root ON stream_readers (root_id);
-- The latest unfinished reply of each task, for as long as its tree has a reader.
CREATE TABLE stream_replies (
    root_id TEXT NOT NULL,
    task_id TEXT NOT NULL,
    seq BIGINT NOT NULL,
    size BIGINT NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (root_id, task_id)
);
-- Holds for the model requests of `on_goal` guardrails, which have no task yet. A hold that is not
-- settled by `expires_at` is charged in full, and its row then stays for a late correction.
CREATE TABLE submission_holds (
    id TEXT PRIMARY KEY,
    key TEXT NOT NULL,
    account TEXT NOT NULL,
    is_charged INTEGER NOT NULL,
    expires_at BIGINT NOT NULL,
    details TEXT NOT NULL);
CREATE INDEX submission_holds_by_expiry ON submission_holds (expires_at);
CREATE INDEX submission_holds_by_key ON submission_holds (key);
CREATE INDEX submission_holds_by_account ON submission_holds (account);

-- Pruning finds the old rows without reading every conversation.
CREATE INDEX conversations_by_age ON conversations (updated_at);
CREATE INDEX conversation_states_by_age ON conversation_states (updated_at);
