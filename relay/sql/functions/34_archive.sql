-- The archiver moves the rows under receipts into history. Until it has, they must behave as if they had gone.

-- A snapshot that lasts does not show a newer receipt. But an insert that conflicts with one raises a serialization
-- failure, as it would have if the row itself had gone. So this tries one, and undoes it.
CREATE OR REPLACE FUNCTION relay.fail_on_unseen_receipt(queue text, seq bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.receipts (delivered_at, keep, first_seq, last_seq, count, queue, seqs)
    VALUES (clock_timestamp(), '0', seq, seq, 1, queue, int8multirange(int8range(seq, seq + 1))) ON CONFLICT DO NOTHING;
    RAISE SQLSTATE 'RL999';
EXCEPTION WHEN SQLSTATE 'RL999' THEN
    RETURN;
END $$;

-- An UPDATE or a DELETE passes by a message that has been delivered. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.pass_by_delivered() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM relay.undelivered o WHERE o.queue = OLD.queue AND o.stage = 'push' AND o.seq = OLD.seq) THEN
        RETURN NULL;
    ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM relay.fail_on_unseen_receipt(OLD.queue, OLD.seq);
    END IF;
    RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
END $$;

-- Triggers fire in the order of their names, and this one comes before `admit`.
CREATE OR REPLACE TRIGGER a_delivered_row_is_gone BEFORE UPDATE OR DELETE ON relay.outbox FOR EACH ROW
WHEN (OLD.stage = 'push' AND current_setting('relay.archiving', true) IS DISTINCT FROM 'on')
EXECUTE FUNCTION relay.pass_by_delivered();

-- A receipt that outlived its rows could be taken for that of new ones, if the sequence were restarted too.
CREATE OR REPLACE FUNCTION relay.drop_receipts() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM relay.receipts;
    DELETE FROM relay.pending_receipts;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER drop_receipts AFTER TRUNCATE ON relay.outbox EXECUTE FUNCTION relay.drop_receipts();

-- Lets this transaction delete delivered rows, or stops that again.
CREATE OR REPLACE FUNCTION relay.set_archiving(is_on boolean) RETURNS text LANGUAGE sql
RETURN set_config('relay.archiving', CASE WHEN is_on THEN 'on' ELSE '' END, true);

-- Archives a receipt that the caller has locked. History gets every message at once. A row that another transaction
-- has locked stays behind, under what is left of the receipt, until a later call can delete it.
-- Plan: one range of the primary key.
CREATE OR REPLACE FUNCTION relay.archive_receipt(r relay.receipts) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    guard text := relay.set_archiving(true);
    stuck bigint[] := '{}';
    -- Nearly always nobody else has touched the rows, which saves a pass to lock them.
    rows tid[] := ARRAY(
        SELECT o.ctid FROM relay.outbox o
        WHERE o.queue = r.queue AND o.stage = 'push' AND o.seq BETWEEN r.first_seq AND r.last_seq AND o.seq <@ r.seqs
          AND o.xmax = 0);
BEGIN
    IF cardinality(rows) < r.count THEN
        SELECT array_agg(free) FILTER (WHERE free IS NOT NULL), coalesce(array_agg(seq) FILTER (WHERE free IS NULL), '{}')
        INTO rows, stuck FROM (
            SELECT o.seq, (SELECT ctid FROM relay.outbox WHERE ctid = o.ctid FOR UPDATE SKIP LOCKED) AS free
            FROM relay.outbox o
            WHERE o.queue = r.queue AND o.stage = 'push' AND o.seq BETWEEN r.first_seq AND r.last_seq AND o.seq <@ r.seqs
            OFFSET 0) found;
    END IF;
    IF r.is_in_history THEN
        DELETE FROM relay.outbox WHERE ctid = ANY (rows);
    ELSE
        PERFORM relay.archive(r.queue, rows, r.keep, r.delivered_at, stuck);
    END IF;

    IF stuck = '{}' THEN
        DELETE FROM relay.receipts WHERE (delivered_at, queue, first_seq) = (r.delivered_at, r.queue, r.first_seq);
    ELSIF cardinality(stuck) < r.count OR NOT r.is_in_history THEN
        UPDATE relay.receipts
        SET is_in_history = true, count = cardinality(stuck),
            seqs = (SELECT range_agg(int8range(seq, seq + 1)) FROM unnest(stuck) seq)
        WHERE (delivered_at, queue, first_seq) = (r.delivered_at, r.queue, r.first_seq);
    END IF;
    guard := relay.set_archiving(false);
END $$;

-- Archives receipts that were written after `after` and at least `age` ago, oldest first, for about 50 ms.
-- Returns the time to go on after, and whether it stopped short. Skips locked receipts. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.archive_receipts(INOUT after timestamptz, age interval, OUT is_more boolean)
LANGUAGE plpgsql AS $$
DECLARE
    guard text := set_config('synchronous_commit', 'off', true);
    deadline timestamptz := clock_timestamp() + '50 ms';
    since timestamptz := coalesce(after, '-infinity');
    -- With no age asked for, that includes receipts from before the clock was set back.
    until timestamptz := CASE WHEN age > '0' THEN statement_timestamp() - age ELSE 'infinity' END;
    receipt relay.receipts;
BEGIN
    is_more := false;
    FOR receipt IN
        SELECT * FROM relay.receipts WHERE delivered_at > since AND delivered_at <= until
        ORDER BY delivered_at FOR UPDATE SKIP LOCKED
    LOOP
        -- Receipts that were written together have one time, so the work can stop only between two times.
        is_more := receipt.delivered_at > after AND after > since AND clock_timestamp() > deadline;
        EXIT WHEN is_more;
        PERFORM relay.archive_receipt(receipt);
        after := receipt.delivered_at;
    END LOOP;
END $$;
