-- A compacted topic keeps a key's last record, so an action that sends older messages again must not let one come last.

-- Every message of the compacted queues that has gone or is on its way, with its version.
CREATE OR REPLACE VIEW relay.compacted_messages AS
SELECT m.* FROM relay.destinations d, LATERAL (
    SELECT queue, key, seq, coalesce(version, seq) AS version, id, payload, payload_bytes, tombstone, headers,
           'infinity'::timestamptz AS delivered_at, seq AS last_seq
    FROM relay.outbox WHERE queue = d.queue AND stage = 'push'
    UNION ALL
    SELECT queue, key, seq, coalesce(version, seq), id, payload, payload_bytes, tombstone, headers, delivered_at, last_seq
    FROM relay.archived WHERE queue = d.queue
) m WHERE d.is_compacted AND m.key IS NOT NULL;

-- The numbers of the selected messages that the action must leave alone: their key has a newer message that is not
-- selected, or may have one that history no longer holds. It reads the queue's history from the oldest of them on.
CREATE OR REPLACE FUNCTION relay.superseded(action text, condition text, target text) RETURNS int8multirange
LANGUAGE plpgsql STABLE SET work_mem = '64MB' AS $$
DECLARE
    numbers int8multirange;
    selected text := 'SELECT queue, key, seq, version FROM %s m WHERE %s AND %s';
BEGIN
    EXECUTE format($query$
        WITH chosen AS MATERIALIZED (
            SELECT coalesce($1, queue) COLLATE "C" AS queue, key, seq, coalesce(version, seq) AS version,
                   -- What was delivered after a message is kept as long as it is.
                   $2 = 'replay' AND queue = coalesce($1, queue) AS is_in_history
            FROM (%s) m
            WHERE key IS NOT NULL AND coalesce($1, queue) IN (SELECT queue FROM relay.destinations WHERE is_compacted)
        ), known AS (
            SELECT queue, key, seq, version, is_in_history FROM chosen
            UNION ALL
            SELECT queue, key, NULL, version, false FROM relay.compacted_messages
            WHERE queue = ANY (ARRAY(SELECT DISTINCT queue FROM chosen)) AND last_seq >= (SELECT min(version) FROM chosen)
        ), keys AS (
            SELECT queue, array_agg(seq) FILTER (WHERE seq IS NOT NULL) AS seqs, max(version) AS newest,
                   max(version) FILTER (WHERE seq IS NOT NULL) AS newest_chosen, bool_or(is_in_history) AS is_in_history
            FROM known GROUP BY queue, key
        ), ends AS MATERIALIZED (
            SELECT c.queue, (SELECT max(f.last_seq) FROM relay.forgotten f WHERE f.queue IN (c.queue, '')) AS last_seq
            FROM (SELECT DISTINCT queue FROM chosen) c
        )
        SELECT range_agg(int8range(seq, seq + 1)) FROM keys JOIN ends USING (queue), unnest(seqs) seq
        WHERE newest > newest_chosen OR NOT is_in_history AND newest_chosen < ends.last_seq
        $query$,
        CASE action
            WHEN 'retry' THEN format(selected, 'relay.waiting', condition, 'stage = ''dead''')
            WHEN 'move' THEN format(selected, 'relay.waiting', condition, 'stage IN (''push'', ''pull'') AND queue <> $1')
            ELSE format(selected, 'relay.receipted', condition, 'is_shown AND ' || relay.is_original())
                 || ' UNION ALL ' || format(selected, 'relay.archived', condition, relay.is_original())
        END)
    INTO numbers USING target, action;
    RETURN numbers;
END $$;

-- The action put older messages at the numbers from `first` to `last`. Where a key got a newer message meanwhile, which
-- may be published before them, this sends that one again behind them. Returns how many it sent.
CREATE OR REPLACE FUNCTION relay.restore_newest(first bigint, last bigint, started timestamptz) RETURNS bigint
LANGUAGE plpgsql SET work_mem = '64MB' AS $$
DECLARE
    sent bigint;
BEGIN
    WITH recent AS MATERIALIZED (
        SELECT queue, key, seq, version, seq BETWEEN first AND last AND seq <> version AS is_put_back
        FROM relay.compacted_messages WHERE delivered_at >= started
    ), keys AS (
        SELECT queue, key, (max(ARRAY[version, seq]))[2] AS newest, max(seq) FILTER (WHERE is_put_back) AS last_put_back
        FROM recent GROUP BY queue, key
    ), overtaken AS MATERIALIZED (
        SELECT queue, newest FROM keys WHERE newest <> last_put_back AND newest <= last
    )
    INSERT INTO relay.outbox (queue, id, key, payload, payload_bytes, tombstone, headers, version)
    SELECT queue, id, key, payload, payload_bytes, tombstone, relay.as_replayed(headers, queue), version
    FROM relay.compacted_messages
    WHERE EXISTS (TABLE overtaken) AND delivered_at >= started AND ((queue, seq) IN (TABLE overtaken)) IS TRUE
    ORDER BY seq;
    GET DIAGNOSTICS sent = ROW_COUNT;
    RETURN sent;
END $$;

-- One step of act() at its end. `marks` is null at first, and again when no more is to do. A pass first waits for the
-- transactions that were open while older messages were put back, since each may bring a newer one.
CREATE OR REPLACE FUNCTION relay.act_on_newest(first bigint, started timestamptz, INOUT marks jsonb)
LANGUAGE plpgsql AS $$
DECLARE
    longest_wait CONSTANT interval := '10 s';
    most_passes CONSTANT integer := 10;
    passes integer := coalesce((marks -> 'passes')::integer, 0);
BEGIN
    IF marks -> 'last_seq' IS NULL THEN
        marks := jsonb_build_object(
            'passes', passes, 'last_seq', relay.last_seq(), 'next_xid', relay.next_xid(), 'at', clock_timestamp());
    ELSIF pg_snapshot_xmin(pg_current_snapshot()) < (marks ->> 'next_xid')::xid8
          AND clock_timestamp() < (marks ->> 'at')::timestamptz + longest_wait THEN
        PERFORM pg_sleep(0.05);
    ELSIF relay.restore_newest(first, (marks -> 'last_seq')::bigint, started) > 0 AND passes < most_passes THEN
        marks := jsonb_build_object('passes', passes + 1);
    ELSE
        marks := NULL;
    END IF;
END $$;
