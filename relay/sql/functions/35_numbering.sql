-- Logical replication copies rows and not sequences, so a database that was moved that way numbers new messages below
-- the old ones. They would overtake those, and a {seq} header would go back.

-- The highest number of each queue's stages in the outbox, and of each queue's last batch in history. No locks, and it
-- leaves history out if that is locked. Plan: one probe of a primary key for each.
CREATE OR REPLACE FUNCTION relay.highest_stored(OUT seq bigint, OUT delivered_at timestamptz) RETURNS SETOF record
LANGUAGE plpgsql STABLE SET lock_timeout = '500ms' AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH RECURSIVE tops AS (
        (SELECT queue, stage, seq FROM relay.outbox ORDER BY queue DESC, stage DESC, seq DESC LIMIT 1)
        UNION ALL
        SELECT next.* FROM tops t, LATERAL (
            (SELECT queue, stage, seq FROM relay.outbox WHERE queue = t.queue AND stage < t.stage
             ORDER BY stage DESC, seq DESC LIMIT 1)
            UNION ALL
            (SELECT queue, stage, seq FROM relay.outbox WHERE queue < t.queue
             ORDER BY queue DESC, stage DESC, seq DESC LIMIT 1)
            LIMIT 1) next
    )
    SELECT seq, NULL::timestamptz FROM tops;
    BEGIN
        RETURN QUERY
        WITH RECURSIVE tops AS (
            (SELECT queue, last_seq, delivered_at FROM relay.history ORDER BY queue DESC, first_seq DESC LIMIT 1)
            UNION ALL
            SELECT next.* FROM tops t, LATERAL (
                SELECT queue, last_seq, delivered_at FROM relay.history WHERE queue < t.queue
                ORDER BY queue DESC, first_seq DESC LIMIT 1) next
        )
        SELECT last_seq, delivered_at FROM tops UNION ALL SELECT last_seq, delivered_at FROM relay.pruned;
    EXCEPTION WHEN lock_not_available THEN
        RETURN;
    END;
END $$;

-- STABLE, so the sequence is read after the snapshot was taken, and no message in it can be ahead by right.
CREATE OR REPLACE FUNCTION relay.is_misnumbered() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT max(seq) FROM relay.highest_stored()) > relay.last_drawn(), false);
END $$;

-- The same for one queue, cheap enough for every fetch. Plan: one probe of the primary key.
CREATE OR REPLACE FUNCTION relay.is_ahead_of_sequence(name text, in_stage relay.stage) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    last_seq bigint := relay.last_drawn();
BEGIN
    RETURN EXISTS (SELECT FROM relay.outbox WHERE queue = name AND stage = in_stage AND seq > last_seq);
END $$;

-- The sequences that number pull queues and captures are left behind in the same way.
CREATE OR REPLACE FUNCTION relay.mend_counters() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM setval(counter, highest) FROM (VALUES
        ('relay.queues_number_seq'::regclass, (SELECT max(number) FROM relay.queues)),
        ('relay.captures_number_seq', (SELECT max(number) FROM relay.captures))) counters (counter, highest)
    WHERE highest > coalesce(pg_sequence_last_value(counter), 0);
END $$;

-- If the sequence is behind, lifts it past the stored numbers, and with it the messages that were sent since it fell
-- back. Returns how many those were, or null if all was well. Senders wait while it works, and it waits for open ones
-- for less time than it takes to declare a deadlock.
CREATE OR REPLACE FUNCTION relay.mend_numbering() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    -- Room for numbers that were used before the move and are stored nowhere.
    margin CONSTANT bigint := 1000000;
    last_seq bigint := relay.last_drawn();
    fell_back_at timestamptz;
    lift bigint;
    lifted bigint;
BEGIN
    PERFORM relay.mend_counters();
    IF NOT relay.is_misnumbered() THEN
        RETURN NULL;
    END IF;
    -- A message that a relay had in hand can be delivered after the fall, so the time of sending counts, if history has it.
    fell_back_at := greatest((SELECT max(created_at) FROM relay.outbox WHERE seq > last_seq), (
        SELECT max(coalesce((SELECT max(m.created_at) FROM relay.archived m
                             WHERE m.delivered_at = top.delivered_at AND m.seq = top.seq), top.delivered_at))
        FROM relay.highest_stored() top WHERE top.seq > last_seq));
    BEGIN
        LOCK TABLE relay.outbox IN SHARE ROW EXCLUSIVE MODE;
    EXCEPTION WHEN lock_not_available THEN
        PERFORM relay.refuse('the sequence relay.seq is behind the stored messages, and cannot be mended while a '
                             'transaction that has written to relay.outbox stays open', code => '55P03');
    END;
    IF relay.last_drawn() >= last_seq + margin THEN
        RETURN NULL;  -- another caller has mended it
    END IF;

    lift := (SELECT max(seq) FROM relay.highest_stored()) + margin;
    last_seq := relay.last_drawn();
    UPDATE relay.outbox o SET seq = o.seq + lift, xid = pg_current_xact_id(), headers = CASE
        WHEN o.queue IN (SELECT queue FROM relay.captures) AND o.headers ->> 'version' ~ '^[0-9]{1,18}$'
        THEN o.headers || jsonb_build_object('version', ((o.headers ->> 'version')::bigint + lift)::text)
        ELSE o.headers END
    WHERE o.seq <= last_seq AND o.created_at > fell_back_at;
    GET DIAGNOSTICS lifted = ROW_COUNT;
    PERFORM setval('relay.seq', last_seq + lift);
    RETURN lifted;
END $$;
