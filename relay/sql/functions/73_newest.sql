-- A compacted topic keeps a key's last record, so an action that sends older messages again must not let one come last.

-- Every message of the compacted topics that has gone or is on its way, with its version. Queues can share a topic.
CREATE OR REPLACE VIEW relay.compacted_messages AS
SELECT d.topic, relay.key_name(m.key, m.key_bytes) AS key_name, m.* FROM relay.destinations d, LATERAL (
    SELECT queue, key, key_bytes, seq, coalesce(version, seq) AS version, id, payload, payload_bytes, tombstone, headers,
           'infinity'::timestamptz AS delivered_at, seq AS last_seq
    FROM relay.outbox WHERE queue = d.queue AND stage = 'push'
    UNION ALL
    SELECT queue, key, key_bytes, seq, coalesce(version, seq), id, payload, payload_bytes, tombstone, headers, delivered_at, last_seq
    FROM relay.archived WHERE queue = d.queue
) m WHERE d.is_compacted AND m.key IS NOT NULL;

-- A purge is about to remove the delivered messages that meet the condition. This notes the older ones of their keys
-- that it leaves, which would otherwise pass for the newest. It keeps numbers, not keys. It reads all of history.
CREATE OR REPLACE FUNCTION relay.note_outdated(selection jsonb, condition text) RETURNS void
LANGUAGE plpgsql SET work_mem = '64MB' AS $$
BEGIN
    EXECUTE format($query$
        WITH purged AS MATERIALIZED (
            SELECT d.topic, relay.key_name(key, key_bytes) AS key_name, max(coalesce(m.version, m.seq)) AS version
            FROM relay.destinations d, LATERAL (
                SELECT key, key_bytes, seq, version FROM relay.archived m WHERE queue = d.queue AND %1$s
                UNION ALL SELECT key, key_bytes, seq, version FROM relay.receipted m WHERE queue = d.queue AND %1$s) m
            WHERE d.is_compacted AND relay.matches(d.queue, $1) GROUP BY d.topic, key_name
        ), kept AS (  -- of any queue, since they can be moved or replayed to any topic
            SELECT key, key_bytes, seq, version FROM relay.archived m WHERE (%1$s) IS NOT TRUE
            UNION ALL SELECT key, key_bytes, seq, version FROM relay.receipted m WHERE (%1$s) IS NOT TRUE
            UNION ALL SELECT key, key_bytes, seq, version FROM relay.undelivered
        )
        INSERT INTO relay.outdated
        SELECT p.topic, range_agg(int8range(k.version, k.version + 1))
        FROM purged p
        JOIN (SELECT relay.key_name(key, key_bytes) AS key_name, coalesce(version, seq) AS version FROM kept) k USING (key_name)
        WHERE EXISTS (TABLE purged) AND k.version < p.version GROUP BY p.topic
        $query$, condition) USING coalesce(selection ->> 'queue', '*');
END $$;

-- The name, if it is known where that queue goes. Any other may be routed to the very topic that the messages came from.
CREATE OR REPLACE FUNCTION relay.known_queue(given text) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT queue FROM relay.destinations WHERE queue = given UNION SELECT name FROM relay.queues WHERE name = given);
END $$;

-- The numbers of the selected messages that the action must leave alone: their key has a newer message that is not
-- selected, or may have one that history no longer holds. It reads the topic's history from the oldest of them on.
CREATE OR REPLACE FUNCTION relay.superseded(action text, condition text, target text) RETURNS int8multirange
LANGUAGE plpgsql STABLE SET work_mem = '64MB' AS $$
DECLARE
    numbers int8multirange;
    selected text := 'SELECT queue, key, key_bytes, seq, version, delivered_at FROM %s m WHERE %s AND %s';
BEGIN
    EXECUTE format($query$
        WITH chosen AS MATERIALIZED (
            SELECT d.topic, relay.key_name(m.key, m.key_bytes) AS key_name, m.seq, coalesce(m.version, m.seq) AS version,
                   CASE WHEN m.queue = d.queue THEN m.delivered_at END AS delivered_at
            FROM (%s) m JOIN relay.destinations d ON d.queue = coalesce($1, m.queue)
            WHERE m.key IS NOT NULL AND d.is_compacted
        ), known AS (
            SELECT topic, key_name, seq, version, delivered_at FROM chosen
            UNION ALL
            SELECT topic, key_name, NULL, version, NULL FROM relay.compacted_messages
            WHERE topic = ANY (ARRAY(SELECT DISTINCT topic FROM chosen)) AND last_seq >= (SELECT min(version) FROM chosen)
        ), keys AS (
            SELECT topic, array_agg(seq) FILTER (WHERE seq IS NOT NULL) AS seqs, max(version) AS newest,
                   max(version) FILTER (WHERE seq IS NOT NULL) AS newest_chosen,
                   coalesce(max(delivered_at), '-infinity') AS delivered_at
            FROM known GROUP BY topic, key_name
        ), ends AS MATERIALIZED (
            SELECT d.topic, max(f.last_seq) AS last_seq, max(f.delivered_at) AS delivered_at
            FROM relay.destinations d JOIN relay.forgotten f ON f.queue IN (d.queue, '')
            WHERE d.topic IN (SELECT topic FROM chosen) GROUP BY d.topic
        )
        SELECT range_agg(int8range(seq, seq + 1)) FROM keys LEFT JOIN ends USING (topic), unnest(seqs) seq
        WHERE newest > newest_chosen OR newest_chosen < ends.last_seq AND keys.delivered_at <= ends.delivered_at
           OR EXISTS (SELECT FROM relay.outdated o WHERE o.topic = keys.topic AND o.versions @> newest_chosen)
        $query$,
        CASE action
            WHEN 'retry' THEN format(selected, 'relay.waiting', condition, 'stage = ''dead''')
            WHEN 'move' THEN format(selected, 'relay.waiting', condition, 'stage IN (''push'', ''pull'') AND queue <> ' || quote_literal(target))
            ELSE format(selected, 'relay.receipted', condition, 'is_shown AND ' || relay.is_original())
                 || ' UNION ALL ' || format(selected, 'relay.archived', condition, relay.is_original())
        END)
    INTO numbers USING relay.known_queue(target);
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
        SELECT topic, queue, key_name, seq, version, seq BETWEEN first AND last AND seq <> version AS is_put_back
        FROM relay.compacted_messages WHERE delivered_at >= started
    ), newest AS (
        SELECT DISTINCT ON (topic, key_name) topic, key_name, seq FROM recent ORDER BY topic, key_name, version DESC, seq DESC
    ), last_put_back AS (
        SELECT DISTINCT ON (topic, key_name) topic, key_name, seq, queue FROM recent WHERE is_put_back
        ORDER BY topic, key_name, seq DESC
    ), overtaken AS MATERIALIZED (
        SELECT n.seq, p.queue FROM newest n JOIN last_put_back p USING (topic, key_name) WHERE n.seq <> p.seq AND n.seq <= last
    )
    INSERT INTO relay.outbox (queue, id, key, key_bytes, payload, payload_bytes, tombstone, headers, version)
    SELECT DISTINCT ON (seq) o.queue, id, key, key_bytes, payload, payload_bytes, tombstone,
           relay.as_replayed(headers, m.queue), version
    FROM relay.compacted_messages m JOIN overtaken o USING (seq)
    WHERE EXISTS (TABLE overtaken) AND delivered_at >= started
    ORDER BY seq;
    GET DIAGNOSTICS sent = ROW_COUNT;
    RETURN sent;
END $$;

-- One step of act() at its end. `marks` is null at first, and again when no more is to do. A pass first waits for the
-- senders' transactions that were open while older messages were put back, since each may bring a newer one. `is_unsure` says
-- that it could not wait for them all.
CREATE OR REPLACE FUNCTION relay.act_on_newest(first bigint, started timestamptz, INOUT marks jsonb, OUT is_unsure boolean)
LANGUAGE plpgsql AS $$
DECLARE
    longest_wait CONSTANT interval := '10 s';
    most_passes CONSTANT integer := 10;
    passes integer := coalesce((marks -> 'passes')::integer, 0);
    is_any_open boolean := pg_snapshot_xmin(pg_current_snapshot()) < (marks ->> 'next_xid')::xid8 AND EXISTS (
        SELECT FROM pg_locks sending LEFT JOIN pg_stat_activity a USING (pid)
        WHERE sending.relation = 'relay.outbox'::regclass AND sending.mode = 'RowExclusiveLock'
          AND sending.database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND (sending.pid IS NULL OR age(a.backend_xid) > age((marks ->> 'next_xid')::xid8::xid)));
BEGIN
    IF marks -> 'last_seq' IS NULL THEN
        marks := jsonb_build_object(
            'passes', passes, 'last_seq', relay.last_drawn(), 'next_xid', relay.next_xid(), 'at', clock_timestamp());
    ELSIF is_any_open AND clock_timestamp() < (marks ->> 'at')::timestamptz + longest_wait THEN
        PERFORM pg_sleep(0.05);
    ELSIF relay.restore_newest(first, (marks -> 'last_seq')::bigint, started) = 0 THEN
        SELECT NULL, is_any_open INTO marks, is_unsure;
    ELSIF passes < most_passes THEN
        marks := jsonb_build_object('passes', passes + 1);
    ELSE
        SELECT NULL, true INTO marks, is_unsure;
    END IF;
END $$;
