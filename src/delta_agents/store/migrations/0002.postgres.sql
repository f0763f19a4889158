-- The last of Procrastinate's migrations that the engine's installed version has.
ALTER TABLE engines ADD COLUMN procrastinate text;

-- Adds the status `waiting`. Every row met the stricter constraint, so none needs validation.
ALTER TABLE tasks DROP CONSTRAINT tasks_check, ADD CONSTRAINT tasks_check
    CHECK ((ended_at IS NULL) = (status IN ('running', 'waiting', 'blocked', 'paused'))) NOT VALID;

-- The sum of two amounts of tokens and money, in their stored JSON form.
CREATE FUNCTION add_amounts(a text, b text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    total jsonb;
    addend jsonb;
    by_currency jsonb;
    currency text;
    amount text;
BEGIN
    IF b = '{{}}' THEN
        RETURN a;
    END IF;
    total := a::jsonb;
    addend := b::jsonb;
    by_currency := coalesce(total -> 'money', '{{}}');
    IF addend -> 'money' IS NOT NULL THEN
        FOR currency, amount IN SELECT * FROM jsonb_each_text(addend -> 'money') LOOP
            by_currency := by_currency || jsonb_build_object(
                currency,
                trim_scale(coalesce(by_currency ->> currency, '0')::numeric + amount::numeric)::text
            );
        END LOOP;
    END IF;
    RETURN jsonb_build_object(
        'tokens',
        coalesce(total ->> 'tokens', '0')::numeric + coalesce(addend ->> 'tokens', '0')::numeric,
        'money',
        by_currency
    )::text;
END
$$;

-- Refuses a commit if concurrent ones took a balance past a bound. NULL is no bound.
CREATE FUNCTION check_balance(
    account text, label text, currency text, max_tokens numeric, threshold_tokens numeric,
    max_money numeric, threshold_money numeric, expected_percent integer
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM account_periods, LATERAL (
            SELECT coalesce(spent::jsonb ->> 'tokens', '0')::numeric AS spent_tokens,
                coalesce(held::jsonb ->> 'tokens', '0')::numeric AS held_tokens,
                coalesce(spent::jsonb -> 'money' ->> currency, '0')::numeric AS spent_money,
                coalesce(held::jsonb -> 'money' ->> currency, '0')::numeric AS held_money
        ) AS totals
        WHERE name = account AND period = label AND (
            spent_tokens + held_tokens > max_tokens OR spent_money + held_money > max_money
            OR spent_tokens >= threshold_tokens OR spent_money >= threshold_money
            OR notified_percent <> expected_percent
        )
    ) THEN
        RAISE 'a balance changed elsewhere, so the transaction runs again';
    END IF;
END
$$;
-- The first agent of a root task's conversation. NULL unless there has been a handoff.
ALTER TABLE tasks ADD COLUMN conversation TEXT;

-- The task of a deferred call has its own id here, so that it leaves its agent free for turns.
ALTER TABLE tasks ADD COLUMN slot TEXT NOT NULL DEFAULT '';
DROP INDEX one_active_task;
CREATE UNIQUE INDEX one_active_task ON tasks (key, agent, slot) WHERE ended_at IS NULL;
-- PostgreSQL's JSON operators refuse a document with an escaped NUL. No account's name has one.
INSERT INTO account_keys (account, key)
SELECT account, key FROM (
    SELECT replace(facts, E'\\u0000', E'\\u0001')::json ->> 'account' AS account, key
    FROM tasks WHERE parent_id IS NULL
    UNION SELECT replace(assignment, E'\\u0000', E'\\u0001')::json ->> 'account', key FROM messages
    UNION SELECT account, key FROM spend_by_key
) AS uses WHERE account <> '';

-- The pg_trgm extension would need a privilege, and ignores punctuation. The high cost keeps the
-- planner from calling this per row instead of using the index.
CREATE FUNCTION list_trigrams(words text) RETURNS bytea[] LANGUAGE sql IMMUTABLE COST 100000 AS $$
    SELECT ARRAY(
        SELECT substr(bytes, start, 3)
        FROM convert_to(words, 'LATIN1') AS bytes, generate_series(1, length(bytes) - 2) AS start
        WHERE position(' '::bytea IN substr(bytes, start, 3)) = 0
    )
$$;
CREATE INDEX task_text_index ON task_texts USING gin (list_trigrams(words))
    WITH (gin_pending_list_limit = 512);
