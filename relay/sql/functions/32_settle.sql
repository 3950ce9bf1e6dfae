-- How a relay records outcomes. Both functions skip locked rows and are safe to repeat. They do nothing for a
-- relay that has lost its membership: after a failover, a number that it remembers may be another message's.
-- They commit without waiting for the disk, since losing such a commit only repeats a message.

-- Marks acknowledged messages delivered. Returns those that an open transaction has locked, to be offered again.
CREATE OR REPLACE FUNCTION relay.settle(me uuid, queue text, seqs bigint[], keep interval) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    guard text := set_config('synchronous_commit', 'off', true);
    low bigint := seqs[1];  -- seqs come sorted
    high bigint := seqs[cardinality(seqs)];
    rows tid[];
    locked bigint[];
BEGIN
    IF NOT relay.is_member(me) THEN
        RETURN '{}';
    END IF;
    -- Nearly always the batch is a dense range of the primary key, and nobody else has touched its rows.
    rows := ARRAY(
        SELECT ctid FROM (
            SELECT o.ctid, o.seq, o.xmax FROM relay.outbox o
            WHERE o.queue = settle.queue AND o.stage = 'push' AND o.seq BETWEEN low AND high
            ORDER BY o.seq LIMIT 16 * cardinality(seqs)) near
        WHERE xmax = 0 AND (seq IN (SELECT unnest(seqs))) IS TRUE);
    IF relay.archive(queue, rows, keep) = cardinality(seqs) THEN
        RETURN '{}';
    END IF;

    SELECT array_agg(free) FILTER (WHERE free IS NOT NULL), array_agg(seq) FILTER (WHERE free IS NULL) INTO rows, locked
    FROM (
        SELECT s.seq, (SELECT ctid FROM relay.outbox WHERE ctid = here.ctid FOR UPDATE SKIP LOCKED) AS free
        FROM unnest(seqs) s (seq), LATERAL (
            SELECT o.ctid FROM relay.outbox o WHERE o.queue = settle.queue AND o.stage = 'push' AND o.seq = s.seq
            LIMIT 1) here
        OFFSET 0) found;
    PERFORM relay.archive(queue, rows, keep);
    RETURN coalesce(locked, '{}');
END $$;

-- Records failed publishes, and returns how many of the messages are now dead. An outage is retried at least
-- every 5 seconds, because everything behind the message waits for its retry. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.fail(
    me uuid, queue text, seqs bigint[], faults relay.fault[], errors text[],
    initial interval, maximum interval, max_attempts integer
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    guard text := set_config('synchronous_commit', 'off', true);
    rejected boolean;
    m record;
    dead integer := 0;
BEGIN
    IF NOT relay.is_member(me) THEN
        RETURN 0;
    END IF;
    FOR i IN 1 .. cardinality(seqs) LOOP
        rejected := faults[i] = 'message';
        SELECT o.ctid, o.rejections + rejected::integer AS rejections INTO m FROM relay.outbox o
        WHERE o.queue = fail.queue AND o.stage = 'push' AND o.seq = seqs[i] FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        IF rejected AND m.rejections >= max_attempts THEN
            dead := dead + 1;
            UPDATE relay.outbox SET attempts = attempts + 1, rejections = m.rejections, last_error = left(errors[i], 1000),
                stage = 'dead', fault = NULL, due_at = NULL
            WHERE ctid = m.ctid;
        ELSE
            UPDATE relay.outbox SET attempts = attempts + 1, rejections = m.rejections, last_error = left(errors[i], 1000),
                fault = faults[i], due_at = clock_timestamp() + CASE WHEN rejected
                    THEN relay.backoff(m.rejections, initial, maximum)
                    ELSE relay.backoff(attempts + 1, initial, least(maximum, '5 seconds')) END
            WHERE ctid = m.ctid;
        END IF;
    END LOOP;
    RETURN dead;
END $$;
