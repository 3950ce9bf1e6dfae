-- What `relay web` reads besides the status. Nothing here writes or locks a row, and each call's work is bounded
-- however many messages there are, so that senders pay for no further index.

-- The delivered messages, a batch to a row. `work` is about what reading one costs, in small messages.
CREATE OR REPLACE VIEW relay.delivered_batches AS
SELECT queue, delivered_at, first_seq, last_seq, coalesce(count + pg_column_size(messages) / 1000, 1) AS work FROM relay.history
UNION ALL
SELECT queue, delivered_at, first_seq, last_seq, count FROM relay.receipts;

-- Select from it by `delivered_at`. Plan: history_time and the receipts' primary key; `|| ''` rules out history's.
CREATE OR REPLACE VIEW relay.delivered_messages AS
SELECT id, queue || '' AS queue, key, payload, payload_bytes, tombstone, headers, state, attempts, last_error, created_at,
       deliver_at, retry_at, delivered_at, seq, traceback, key_bytes
FROM relay.receipted WHERE is_shown
UNION ALL
SELECT id, queue || '', key, payload, payload_bytes, tombstone, headers, state, attempts, last_error, created_at,
       deliver_at, retry_at, delivered_at, seq, traceback, key_bytes
FROM relay.archived;

-- A line of a list for each of the first rows `m` of the view that meet the condition. A large payload is not read.
CREATE OR REPLACE FUNCTION relay.listed(view text, condition text, ordering text, most integer) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    lines jsonb;
BEGIN
    EXECUTE format($query$
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'id', id, 'queue', relay.legible(queue), 'seq', seq, 'key', relay.shown_key(key, key_bytes), 'state', state,
            'attempts', attempts, 'last_error', relay.legible(left(last_error, 300)), 'created_at', created_at,
            'delivered_at', delivered_at,
            'form', CASE WHEN tombstone THEN 'tombstone' WHEN payload IS NULL THEN 'bytes' ELSE 'json' END,
            'beginning', CASE WHEN pg_column_size(payload) < 2000 THEN relay.legible(left(payload::text, 120)) END
        ) ORDER BY %3$s), '[]')
        FROM (SELECT * FROM %1$s m WHERE %2$s ORDER BY %3$s LIMIT %4$s) m
        $query$, view, condition, ordering, most) INTO lines;
    RETURN lines;
END $$;

-- The numbers of all that can match in one queue and stage, if an index has them and they are few. Otherwise null.
-- Plan: outbox_id, outbox_key, outbox_due or outbox_lease, which the conditions and orders leave no choice of.
CREATE OR REPLACE FUNCTION relay.indexed_numbers(selection jsonb, queue text, stage relay.stage) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    few CONSTANT integer := 5000;
    numbers bigint[];
    here text := format('queue = %L AND stage = %L', queue, stage);
    lookup text := CASE
        WHEN stage <> 'push' AND selection ? 'id' THEN format('id = %L AND stage <> ''push''', selection ->> 'id')
        WHEN stage <> 'push' AND selection ? 'key'
            THEN format('%s AND key = %L ORDER BY relay.turn(stage, attempts, seq)', here, (relay.selected_key(selection ->> 'key')).key)
        WHEN stage = 'push' AND selection ->> 'state' = 'retrying' THEN here || ' AND due_at IS NOT NULL ORDER BY due_at'
        WHEN selection ->> 'state' = 'leased' THEN here || ' AND lease_token IS NOT NULL ORDER BY lease_token' END;
BEGIN
    IF lookup IS NOT NULL THEN
        EXECUTE format('SELECT ARRAY(SELECT seq FROM relay.outbox WHERE %s LIMIT %s)', lookup, few) INTO numbers;
    END IF;
    RETURN CASE WHEN cardinality(numbers) < few THEN numbers END;
END $$;

-- One step of browse() through the outbox, within one queue and stage. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.browse_waiting(
    selection jsonb, most integer, budget integer, INOUT place jsonb, OUT lines jsonb
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    highest CONSTANT bigint := 9223372036854775807;
    glob text := coalesce(selection ->> 'queue', '*');
    stages relay.stage[] := CASE selection ->> 'state'
        WHEN 'dead' THEN '{dead}' WHEN 'scheduled' THEN '{scheduled}' WHEN 'leased' THEN '{pull}'
        WHEN 'retrying' THEN '{push,pull}' WHEN 'blocked' THEN '{push,pull}' WHEN 'ready' THEN '{scheduled,push,pull}'
        ELSE '{dead,scheduled,push,pull}' END;
    next record;
    edge bigint;
    numbers bigint[];
BEGIN
    lines := '[]';
    SELECT o.queue, o.stage, o.seq INTO next FROM relay.outbox o
    WHERE (o.queue, o.stage, o.seq) > (place ->> 1, (place ->> 2)::relay.stage, (place ->> 3)::bigint)
    ORDER BY o.queue, o.stage, o.seq LIMIT 1;
    IF NOT FOUND OR NOT starts_with(next.queue, substring(glob FROM '^[^*?]*')) THEN
        place := NULL;
        RETURN;
    END IF;
    IF NOT (relay.matches(next.queue, glob) AND next.stage = ANY (stages)) THEN
        edge := highest;
    ELSE  -- behind a drain, millions of rows may be under receipts
        SELECT upper(run) - 1 INTO edge FROM relay.indexed_receipts r, unnest(r.seqs) run
        WHERE next.stage = 'push' AND r.queue_hash @> hashtext(next.queue)::bigint AND r.seqs @> next.seq
          AND r.queue || '' = next.queue AND run @> next.seq;
    END IF;
    IF edge IS NULL THEN
        numbers := relay.indexed_numbers(selection, next.queue, next.stage);
        SELECT coalesce(max(seq), highest) INTO edge FROM (
            SELECT o.seq FROM relay.outbox o WHERE numbers IS NULL AND o.queue = next.queue AND o.stage = next.stage
              AND o.seq >= next.seq ORDER BY o.seq LIMIT budget) stretch;
        lines := relay.listed('relay.waiting', concat_ws(' AND ',
            format('m.queue = %L AND m.stage = %L', next.queue, next.stage),
            CASE WHEN numbers IS NULL THEN format('m.seq BETWEEN %s AND %s', next.seq, edge)
                 ELSE format('m.seq = ANY (%L)', ARRAY(SELECT n FROM unnest(numbers) n WHERE n >= next.seq)) END,
            relay.condition(selection)),
            -- Before PostgreSQL 17, an index cannot both look up a list and keep its order.
            CASE WHEN numbers IS NULL THEN 'seq' ELSE 'seq + 0' END, most);
    END IF;
    place := jsonb_build_array('waiting', next.queue, next.stage, coalesce((lines -> (most - 1) ->> 'seq')::bigint, edge));
END $$;

-- One step of browse() through what has been delivered, back in time. Plan: history_time and the receipts' primary key.
CREATE OR REPLACE FUNCTION relay.browse_delivered(
    selection jsonb, most integer, budget integer, INOUT place jsonb, OUT lines jsonb
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    latest timestamptz := place ->> 1;
    below bigint := place ->> 2;  -- of those delivered at `latest`; null if they have all been gone through
    since timestamptz := coalesce(selection ->> 'since', '-infinity');
    batch record;
    earliest timestamptz;
    times timestamptz[] := '{}';
    work bigint := 0;
BEGIN
    FOR batch IN
        SELECT b.delivered_at, b.work, relay.matches(b.queue, coalesce(selection ->> 'queue', '*')) AS is_selected
        FROM relay.delivered_batches b
        WHERE b.delivered_at BETWEEN since AND latest AND (below IS NOT NULL OR b.delivered_at < latest)
        ORDER BY b.delivered_at DESC
    LOOP
        EXIT WHEN work >= budget AND batch.delivered_at < earliest;
        earliest := batch.delivered_at;
        work := work + 5;
        IF batch.is_selected THEN
            times := times || earliest;
            work := work + batch.work;
        END IF;
    END LOOP;
    lines := relay.listed('relay.delivered_messages', format(
        'm.delivered_at = ANY (%L) AND (m.delivered_at < %L OR m.seq < %L) AND %s', times, latest, below, relay.condition(selection)
    ), 'delivered_at DESC, seq DESC', most);
    place := CASE WHEN jsonb_array_length(lines) = most THEN jsonb_build_array('delivered', lines -> -1 -> 'delivered_at', lines -> -1 -> 'seq')
                  WHEN work >= budget THEN jsonb_build_array('delivered', earliest, NULL) END;
END $$;

-- A page of what relay.find() lists, in the same order. It stops once it has `most`, or has searched for `patience`.
-- `place` is null at first, and then says where to go on, until it is null again at the end.
CREATE OR REPLACE FUNCTION relay.browse(selection jsonb, most integer, patience interval, INOUT place jsonb, OUT lines jsonb)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET lock_timeout = '1s' AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + patience;
    state text := selection ->> 'state';
    -- Working out a row's state costs several times as much as looking at it.
    largest_budget integer := CASE WHEN state IN ('ready', 'blocked', 'retrying') THEN 10000 ELSE 40000 END;
    budget integer := most;
    newest jsonb := jsonb_build_array('delivered', coalesce(selection ->> 'until', 'infinity'), 9223372036854775807);
    step record;
BEGIN
    lines := '[]';
    place := coalesce(place, CASE WHEN state = 'delivered' THEN newest ELSE jsonb_build_array(
        'waiting', substring(coalesce(selection ->> 'queue', '') FROM '^[^*?]*'), 'dead', -9223372036854775807) END);
    LOOP
        IF place ->> 0 = 'waiting' THEN
            step := relay.browse_waiting(selection, most - jsonb_array_length(lines), budget, place);
            place := coalesce(step.place, CASE WHEN state IS NULL THEN newest END);
        ELSIF place ->> 0 = 'delivered' AND coalesce(state, 'delivered') = 'delivered' THEN
            step := relay.browse_delivered(selection, most - jsonb_array_length(lines), budget, place);
            place := step.place;
        ELSE
            PERFORM relay.refuse('this is not a place in that search', 'Start from its first page.');
        END IF;
        lines := lines || step.lines;
        budget := least(4 * budget, largest_budget);
        EXIT WHEN place IS NULL OR jsonb_array_length(lines) = most OR clock_timestamp() > deadline;
    END LOOP;
END $$;

-- One message, with the first `most_bytes` of its payload. No row if it has gone, or has been given another number.
-- Plan: the primary keys of the outbox and of history.
CREATE OR REPLACE FUNCTION relay.message_at(queue text, seq bigint, delivered_at timestamptz, most_bytes integer)
RETURNS TABLE (details jsonb, payload bytea) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET lock_timeout = '1s' AS $$
#variable_conflict use_variable
DECLARE
    m record;
    most_headers CONSTANT integer := 100;
BEGIN
    SELECT w.id, w.key, w.payload, w.payload_bytes, w.tombstone, w.headers, w.state, w.attempts, w.last_error, w.created_at,
           w.deliver_at, w.retry_at, w.delivered_at, w.traceback, w.key_bytes
    INTO m FROM relay.waiting w WHERE w.queue = queue AND w.stage = ANY ('{dead,scheduled,push,pull}') AND w.seq = seq;
    IF NOT FOUND THEN
        SELECT d.id, d.key, d.payload, d.payload_bytes, d.tombstone, d.headers, d.state, d.attempts, d.last_error, d.created_at,
               d.deliver_at, d.retry_at, d.delivered_at, d.traceback, d.key_bytes
        INTO m FROM relay.delivered_messages d WHERE d.queue = queue AND d.seq = seq AND d.delivered_at = ANY (delivered_at || ARRAY(
            SELECT near.delivered_at FROM (
                SELECT b.delivered_at, b.last_seq FROM relay.delivered_batches b WHERE b.queue = queue AND b.first_seq <= seq
                ORDER BY b.first_seq DESC LIMIT 20000) near
            WHERE near.last_seq >= seq LIMIT 50));
    END IF;
    IF FOUND THEN
        payload := coalesce(m.payload_bytes, convert_to(relay.legible(m.payload::text), 'UTF8'), '');
        details := jsonb_build_object(
            'id', m.id, 'queue', queue, 'seq', seq, 'key', relay.shown_key(m.key, m.key_bytes), 'state', m.state, 'attempts', m.attempts,
            'last_error', relay.legible(left(m.last_error, 5000)), 'traceback', relay.legible(right(m.traceback, 50000)),
            'created_at', m.created_at, 'deliver_at', m.deliver_at, 'retry_at', m.retry_at, 'delivered_at', m.delivered_at,
            'form', CASE WHEN m.tombstone THEN 'tombstone' WHEN m.payload IS NULL THEN 'bytes' ELSE 'json' END,
            'beginning', NULL, 'size', octet_length(payload), 'is_replay', m.headers ->> 'relay-replay' IS NOT DISTINCT FROM queue,
            'header_count', (SELECT count(*) FROM jsonb_object_keys(m.headers)),
            'headers', (SELECT coalesce(jsonb_agg(jsonb_build_object(
                            'name', relay.legible(left(name, 1000)), 'value', relay.legible(left(value, 2000)), 'is_cut', length(value) > 2000)), '[]')
                        FROM (SELECT * FROM jsonb_each_text(m.headers) h (name, value) LIMIT most_headers) shown));
        payload := substr(payload, 1, most_bytes);
        RETURN NEXT;
    END IF;
END $$;

-- The nearest `most` messages of a key on one side of a number, in each stage and among the delivered. `is_whole`: it has
-- looked at all of the queue on that side. Plan: the primary keys of the outbox and of history.
CREATE OR REPLACE FUNCTION relay.neighbours(queue text, key text, seq bigint, is_later boolean, most integer,
                                            OUT lines jsonb, OUT is_whole boolean)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off SET lock_timeout = '1s' AS $$
DECLARE
    budget CONSTANT integer := 40000;
    side text := CASE WHEN is_later THEN '>' ELSE '<' END;
    direction text := CASE WHEN is_later THEN 'ASC' ELSE 'DESC' END;
    wanted text := format('m.queue = %L AND %s AND m.seq %s %s', queue, relay.condition(jsonb_build_object('key', key)), side, seq);
    stage relay.stage;
    edge bigint;
    times timestamptz[];
    work bigint;
BEGIN
    -- Batches can overlap, so some that begin before the number hold later ones.
    EXECUTE format($query$
        SELECT array_agg(delivered_at) FILTER (WHERE before < $3), sum(work) FROM (
            SELECT delivered_at, work, sum(work) OVER (ROWS UNBOUNDED PRECEDING) - work AS before FROM (
                (SELECT * FROM (SELECT * FROM relay.delivered_batches WHERE $4 AND queue = $1 AND first_seq <= $2
                                ORDER BY first_seq DESC LIMIT 1000) earlier WHERE last_seq > $2)
                UNION ALL
                (SELECT * FROM relay.delivered_batches WHERE queue = $1 AND first_seq %s $2 ORDER BY first_seq %s LIMIT $3 / 8)
            ) found) near
        $query$, side, direction) INTO times, work USING queue, seq, budget, is_later;
    is_whole := coalesce(work < budget AND cardinality(times) < budget / 8, true);
    lines := relay.listed('relay.delivered_messages', format('m.delivered_at = ANY (%L) AND %s', times, wanted), 'seq ' || direction, most);
    FOREACH stage IN ARRAY enum_range(stage) LOOP
        EXECUTE format('SELECT seq FROM relay.outbox WHERE queue = $1 AND stage = $2 AND seq %s $3 ORDER BY seq %s OFFSET $4 LIMIT 1',
                       side, direction) INTO edge USING queue, stage, seq, budget;
        is_whole := is_whole AND edge IS NULL;
        lines := lines || relay.listed('relay.waiting', concat_ws(' AND ', wanted, format('m.stage = %L', stage), edge || side || 'm.seq'),
                                       'seq ' || direction, most);
    END LOOP;
END $$;

-- Where a queue goes: its topic as a relay last found it, or its settings as a pull queue.
CREATE OR REPLACE FUNCTION relay.queue_details(name text) RETURNS jsonb LANGUAGE plpgsql STABLE SET lock_timeout = '1s' AS $$
BEGIN
    RETURN jsonb_build_object(
        'destination', (SELECT to_jsonb(d) FROM relay.destinations d WHERE d.queue = queue_details.name),
        'pauses', ARRAY(SELECT pattern FROM relay.pauses WHERE relay.matches(queue_details.name, pattern) ORDER BY 1),
        'pull', (SELECT jsonb_build_object(
                     'lease', date_part('epoch', lease), 'retry_initial', date_part('epoch', retry_initial),
                     'retry_max', date_part('epoch', retry_max), 'max_attempts', max_attempts,
                     'keep_delivered', date_part('epoch', keep_delivered))
                 FROM relay.queues q WHERE q.name = queue_details.name));
END $$;

-- Each queue's deliveries a second, in steps back from now, as far as the newest 200,000 batches reach. Plan: history_time.
CREATE OR REPLACE FUNCTION relay.past_rates(step_seconds integer, steps integer)
RETURNS TABLE (steps_ago integer, rates jsonb) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = '1s' AS $$
DECLARE
    most CONSTANT integer := 200000;
BEGIN
    RETURN QUERY
    WITH recent AS (
        SELECT queue, count, floor(date_part('epoch', statement_timestamp() - delivered_at) / step_seconds)::integer AS ago
        FROM relay.history WHERE delivered_at BETWEEN statement_timestamp() - make_interval(secs => steps * step_seconds) AND statement_timestamp()
        ORDER BY delivered_at DESC LIMIT most)
    SELECT ago, jsonb_object_agg(queue, rate) FROM (
        SELECT ago, queue, sum(count)::float8 / step_seconds AS rate FROM recent
        WHERE (SELECT count(*) < most FROM recent) OR ago < (SELECT max(ago) FROM recent) GROUP BY ago, queue) by_queue
    GROUP BY ago;
END $$;
