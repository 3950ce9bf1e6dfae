-- How a relay records what Kafka answered. Its calls are safe to repeat. They do nothing, and return no row,
-- for a relay that has lost its membership: after a failover, a number that it remembers may be another message's.

-- A receipt for each element of the arrays. Only a repeat can conflict.
CREATE OR REPLACE FUNCTION relay.write_receipts(queues text[], seqs int8multirange[], counts integer[], keep_seconds float8[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.receipts (delivered_at, keep, first_seq, last_seq, count, queue, seqs)
    SELECT statement_timestamp(), make_interval(secs => r.keep), lower(r.seqs), upper(r.seqs) - 1, r.count, r.queue, r.seqs
    FROM unnest(queues, seqs, counts, keep_seconds) r (queue, seqs, count, keep)
    ON CONFLICT DO NOTHING;
END $$;

-- Records deliveries, in place of the pending receipts with these ids and tokens. It does not touch the outbox, so no
-- lock on a message can hold it up, or let a later message be recorded before an earlier one. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.record_deliveries(
    me uuid, queues text[], seqs int8multirange[], counts integer[], keep_seconds float8[],
    ids text[] DEFAULT '{}', tokens bigint[] DEFAULT '{}'
) RETURNS SETOF boolean LANGUAGE plpgsql AS $$
BEGIN
    IF relay.begin_as_member(me) THEN
        PERFORM relay.write_receipts(queues, seqs, counts, keep_seconds);
        FOR i IN 1 .. cardinality(ids) LOOP
            DELETE FROM relay.pending_receipts WHERE transactional_id = ids[i] AND token = tokens[i];
        END LOOP;
        RETURN NEXT true;
    END IF;
END $$;

-- Records failed publishes under one retry policy. Returns the messages that are now dead, and those whose rows
-- another transaction has locked. An outage is retried at least every 5 seconds, because everything behind the message waits
-- for its retry. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.record_failures(
    me uuid, queues text[], seqs bigint[], faults relay.fault[], causes text[], errors text[],
    initial interval, maximum interval, max_attempts integer
) RETURNS TABLE (dead bigint[], locked bigint[]) LANGUAGE plpgsql AS $$
DECLARE
    is_rejected boolean;
    is_dead boolean;
    m record;
BEGIN
    IF NOT relay.begin_as_member(me) THEN
        RETURN;
    END IF;
    SELECT '{}', '{}' INTO dead, locked;
    FOR i IN 1 .. cardinality(seqs) LOOP
        is_rejected := faults[i] = 'message';
        SELECT o.ctid, o.due_at, o.rejections + is_rejected::integer AS rejections INTO m FROM relay.outbox o
        WHERE o.queue = queues[i] AND o.stage = 'push' AND o.seq = seqs[i] FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            locked := locked || ARRAY(
                SELECT o.seq FROM relay.outbox o WHERE o.queue = queues[i] AND o.stage = 'push' AND o.seq = seqs[i]);
            CONTINUE;
        END IF;
        CONTINUE WHEN m.due_at > clock_timestamp();  -- this call is a repeat
        is_dead := coalesce(is_rejected AND m.rejections >= max_attempts, false);
        IF is_dead THEN
            dead := dead || seqs[i];
        END IF;
        UPDATE relay.outbox SET
            attempts = attempts + 1, rejections = m.rejections, cause = causes[i], last_error = left(errors[i], 1000),
            stage = CASE WHEN is_dead THEN 'dead' ELSE stage END,
            fault = CASE WHEN NOT is_dead THEN faults[i] END,
            due_at = clock_timestamp() + CASE
                WHEN is_dead THEN NULL
                WHEN is_rejected THEN relay.backoff(m.rejections, initial, maximum)
                ELSE relay.backoff(attempts + 1, initial, least(maximum, '5 seconds')) END
        WHERE ctid = m.ctid;
    END LOOP;
    RETURN NEXT;
END $$;
