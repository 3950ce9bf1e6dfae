-- Retry, discard, move, replay and purge, in bounded steps. Start at act(), at the end.

-- One step of act() through the outbox, in primary key order. It waits for locked rows rather than skip them,
-- which would reorder a move and leave a purge incomplete.
CREATE OR REPLACE FUNCTION relay.act_on_waiting(
    action text, condition text, target text, dry_run boolean, selection jsonb, INOUT place jsonb, OUT count bigint, OUT met boolean
) LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
    after text := format('(m.queue, m.stage, m.seq) > (%L, %L, %L)', place ->> 0, place ->> 1, place ->> 2);
    upto text := 'true';
    -- A few are found in one step, and sorted. The primary key finds a number only under each stage.
    is_few boolean := jsonb_strip_nulls(selection) ?| '{id,numbers}';
    edge relay.outbox;
    queues text[];
    stages relay.stage[];
    seqs bigint[];
BEGIN
    IF is_few THEN
        upto := format('m.stage = ANY (%L)', enum_range(NULL::relay.stage));
    ELSE
        EXECUTE format('SELECT queue, stage, seq FROM relay.outbox m WHERE %s ORDER BY queue, stage, seq OFFSET 10000 LIMIT 1',
                       concat_ws(' AND ', after, 'm.queue = ' || quote_literal(relay.named_queue(selection))))
        INTO edge.queue, edge.stage, edge.seq;
    END IF;
    -- An index scan ends on a row comparison only where its first column does, so each step would read all of a long queue.
    IF edge.queue = place ->> 0 AND edge.stage::text = place ->> 1 THEN
        after := format('m.queue = %L AND m.stage = %L AND m.seq > %L', edge.queue, edge.stage, place ->> 2);
        upto := format('m.seq <= %L', edge.seq);
    ELSIF edge.seq IS NOT NULL THEN
        upto := format('(m.queue, m.stage, m.seq) <= (%L, %L, %L)', edge.queue, edge.stage, edge.seq);
    END IF;
    place := CASE WHEN edge.seq IS NOT NULL THEN jsonb_build_array(edge.queue, edge.stage, edge.seq) END;
    EXECUTE format(
        'SELECT array_agg(queue), array_agg(stage), array_agg(seq), count(*) FROM (SELECT * FROM relay.waiting m '
        'WHERE %s AND %s AND %s AND %s ORDER BY queue, stage, %s LIMIT 2000) chosen', after, upto, condition,
        CASE action WHEN 'retry' THEN 'm.state IN (''dead'', ''retrying'')' WHEN 'discard' THEN 'm.stage <> ''dead'''
                    WHEN 'move' THEN format('m.queue <> %L', target) ELSE 'true' END,
        CASE WHEN is_few THEN 'seq + 0' ELSE 'seq' END)
    INTO queues, stages, seqs, count;
    met := count > 0;
    IF count = 2000 THEN
        place := jsonb_build_array(queues[count], stages[count], seqs[count]);
    END IF;
    IF NOT dry_run THEN
        count := relay.act_on_chosen(action, target, queues, stages, seqs);
    END IF;
END $$;

-- Locks the messages in the order given, and returns how many it changed. Plan: the primary key, then each address.
CREATE OR REPLACE FUNCTION relay.act_on_chosen(action text, target text, queues text[], stages relay.stage[], seqs bigint[])
RETURNS bigint LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET enable_nestloop = on SET enable_tidscan = on SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    rows tid[] := ARRAY(
        SELECT locked.ctid FROM unnest(queues, stages, seqs) c (queue, stage, seq), LATERAL (
            SELECT ctid FROM relay.outbox WHERE queue = c.queue AND stage = c.stage AND seq = c.seq FOR UPDATE) locked);
    changed bigint := 0;
    hastened bigint := 0;
    renumbered bigint[];
BEGIN
    IF action = 'purge' THEN
        DELETE FROM relay.outbox WHERE ctid = ANY (rows);
        GET DIAGNOSTICS changed = ROW_COUNT;
        RETURN changed;
    ELSIF action = 'discard' THEN
        UPDATE relay.outbox SET stage = 'dead', due_at = NULL, fault = NULL, lease_token = NULL, lease_expires_at = NULL,
            last_error = coalesce(last_error, 'discarded')
        WHERE ctid = ANY (rows);
        GET DIAGNOSTICS changed = ROW_COUNT;
        RETURN changed;
    END IF;
    -- The trigger numbers the rows as the join meets them, and the settings above leave only a loop over the array.
    -- The cast keeps the planner from looping over a partial index instead.
    EXECUTE format($query$
        WITH sent AS (
            UPDATE relay.outbox o SET %s FROM unnest($1) WITH ORDINALITY chosen (address, place)
            WHERE o.ctid = chosen.address AND %s RETURNING o.seq, o.stage, chosen.place)
        SELECT count(*), array_agg(seq ORDER BY place) FILTER (WHERE stage <> 'dead') FROM sent $query$,
        CASE action WHEN 'move' THEN 'queue = $2' ELSE 'seq = NULL' END, CASE action WHEN 'move' THEN 'true' ELSE 'o.stage::text = ''dead''' END)
    INTO changed, renumbered USING rows, target;
    IF renumbered <> ARRAY(SELECT unnest(renumbered) ORDER BY 1) THEN
        PERFORM relay.refuse('PostgreSQL chose a plan that would reorder the messages', 'Take them one at a time, by id.', 'XX000');
    ELSIF action = 'retry' THEN
        UPDATE relay.outbox SET due_at = clock_timestamp()
        WHERE ctid = ANY (rows) AND (lease_expires_at > clock_timestamp()) IS NOT TRUE;
        GET DIAGNOSTICS hastened = ROW_COUNT;
    END IF;
    RETURN changed + hastened;
END $$;

-- One step of act() through the receipts written by `until`: it archives some, so that history has every delivered
-- message, and returns true if there are more. It waits for a receipt that a relay is archiving. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.act_on_receipts(selection jsonb, until timestamptz) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    receipt relay.receipts;
    work integer := 0;
BEGIN
    FOR receipt IN
        SELECT * FROM relay.receipts
        WHERE delivered_at <= until AND NOT is_in_history AND relay.matches(queue, coalesce(selection ->> 'queue', '*'))
        ORDER BY delivered_at FOR UPDATE
    LOOP
        PERFORM relay.archive_receipt(receipt);
        work := work + 20 + receipt.count;
        IF work >= 10000 THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;

-- The archiver leaves a locked row behind, with a copy in history. A purge waits for the lock and deletes it.
CREATE OR REPLACE FUNCTION relay.purge_left_behind(condition text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.set_archiving(true);
    EXECUTE format(
        'DELETE FROM relay.outbox WHERE (queue, stage, seq) IN '
        '(SELECT queue, ''push''::relay.stage, seq FROM relay.receipted m WHERE is_in_history AND %s)', condition);
    PERFORM relay.set_archiving(false);
END $$;

-- One step of act() through history. Batches can overlap in their numbers, so a step covers a range of numbers, and
-- `place` carries the batches that reach past it. That keeps a replay in key order. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.act_on_delivered(
    action text, condition text, target text, dry_run boolean, selection jsonb, INOUT place jsonb, OUT count bigint
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    queue text COLLATE "C" := place ->> 0;
    low bigint := place ->> 1;
    lowest CONSTANT bigint := -9223372036854775807;
    high bigint;
    batches bigint[] := ARRAY(SELECT jsonb_array_elements_text(place -> 2)::bigint);
    batch record;
    work bigint := 0;
    chosen text;
    numbers bigint[] := relay.selected_numbers(selection);
BEGIN
    FOR batch IN
        SELECT h.first_seq, h.count + pg_column_size(h.messages) / 1000 AS work FROM relay.history h
        WHERE h.queue = queue AND h.first_seq >= low AND relay.matches(queue, coalesce(selection ->> 'queue', '*'))
          AND h.delivered_at >= coalesce((selection ->> 'since')::timestamptz, '-infinity') AND h.messages IS NOT NULL
          AND h.delivered_at <= coalesce((selection ->> 'until')::timestamptz, 'infinity')
          AND (numbers IS NULL OR h.first_seq <= ANY (numbers) AND h.last_seq >= ANY (numbers))
        ORDER BY h.first_seq
    LOOP
        high := CASE WHEN work >= 5000 THEN batch.first_seq END;
        EXIT WHEN high IS NOT NULL;
        batches := batches || batch.first_seq;
        work := work + batch.work;
    END LOOP;

    chosen := format('FROM relay.archived m WHERE m.queue = $1 AND m.first_seq = ANY ($2) AND m.seq >= $3 '
                     'AND m.seq < coalesce($4, m.seq + 1) AND %s', condition);
    IF action = 'replay' THEN
        chosen := chosen || ' AND ' || relay.is_original();
    END IF;
    EXECUTE CASE
        WHEN dry_run THEN format('SELECT count(*) %s', chosen)
        WHEN action = 'replay' THEN format(
            'WITH sent AS (INSERT INTO relay.outbox (queue, id, key, key_bytes, payload, payload_bytes, tombstone, headers, version) '
            'SELECT coalesce($5, queue), id, key, key_bytes, payload, payload_bytes, tombstone, '
            'relay.as_replayed(headers, queue), coalesce(version, seq) %s ORDER BY seq RETURNING 1) '
            'SELECT count(*) FROM sent', chosen)
        ELSE format(
            'WITH doomed AS (SELECT first_seq, array_agg(seq) AS seqs %s GROUP BY first_seq), '
            'rewritten AS (UPDATE relay.history h SET messages = (SELECT coalesce(array_agg(kept), ''{}'') FROM unnest(h.messages) kept '
            'WHERE kept.seq NOT IN (SELECT unnest(d.seqs))) FROM doomed d WHERE h.queue = $1 AND h.first_seq = d.first_seq) '
            'SELECT coalesce(sum(cardinality(seqs)), 0) FROM doomed', chosen)
    END INTO count USING queue, batches, low, high, target;

    IF high IS NOT NULL THEN
        place := jsonb_build_array(queue, high, ARRAY(
            SELECT h.first_seq FROM relay.history h WHERE h.queue = queue AND h.first_seq = ANY (batches) AND h.last_seq >= high));
    ELSE
        place := (SELECT jsonb_build_array(h.queue, lowest, '[]'::jsonb) FROM relay.history h WHERE h.queue > queue
                  ORDER BY h.queue LIMIT 1);
    END IF;
END $$;

-- A further condition on the row `m`: that no Kafka transaction has it on its way.
CREATE OR REPLACE FUNCTION relay.unless_pending() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN format(' AND NOT m.seq <@ %L::int8multirange', (
        SELECT coalesce(range_agg(run), '{}')
        FROM relay.pending_receipts, unnest(seqs) of_queue (runs), unnest(of_queue.runs) run));
END $$;

-- True, after a pause, if a Kafka transaction has selected messages on their way. It raises if that has gone on for long.
CREATE OR REPLACE FUNCTION relay.wait_for_pending(condition text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    oldest timestamptz;
BEGIN
    EXECUTE format($query$
        SELECT min(p.written_at) FROM relay.pending_receipts p, unnest(p.queues, p.seqs) part (queue, seqs) WHERE EXISTS (
            SELECT FROM relay.waiting m WHERE m.queue = part.queue AND m.stage = 'push'
              AND m.seq BETWEEN lower(part.seqs) AND upper(part.seqs) AND m.seq <@ part.seqs AND %s OFFSET 0)
        $query$, condition) INTO oldest;
    IF oldest < clock_timestamp() - interval '5 s' THEN
        PERFORM relay.refuse('a Kafka transaction whose outcome is not known yet may have delivered some of these messages',
                             'They were left alone. Run it again once a relay has found out.');
    END IF;
    PERFORM pg_sleep(0.05) WHERE oldest IS NOT NULL;
    RETURN oldest IS NOT NULL;
END $$;

-- The first step of act(): checks what is asked, and lists the parts to go through. The outbox comes before the receipts
-- and history, so a message that is delivered meanwhile is still met.
CREATE OR REPLACE FUNCTION relay.plan_action(action text, selection jsonb, target text, dry_run boolean, condition text)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    given jsonb := coalesce(jsonb_strip_nulls(selection) - '{allow_older,is_exact}'::text[], '{}');
    state text := given ->> 'state';
    sends_again boolean := action IN ('retry', 'move', 'replay');
    guards_newest boolean := sends_again AND selection -> 'allow_older' IS DISTINCT FROM 'true' AND EXISTS (
        SELECT FROM relay.destinations d WHERE d.is_compacted
          AND CASE WHEN relay.known_queue(target) IS NULL THEN relay.matches(d.queue, coalesce(given ->> 'queue', '*'))
                   ELSE d.queue = target END);
    superseded int8multirange;
    parts text[] := '{}';
BEGIN
    IF (action IN ('retry', 'discard', 'move', 'replay', 'purge')) IS NOT TRUE THEN
        PERFORM relay.refuse(format('the action must be retry, discard, move, replay or purge, not %L', action));
    ELSIF given = '{}' THEN
        PERFORM relay.refuse('select some messages by id, queue, key, state or time', 'The queue * selects them all.');
    ELSIF action = 'move' OR target IS NOT NULL THEN
        PERFORM relay.check_queue_name(target);
    END IF;
    IF sends_again AND NOT dry_run THEN
        PERFORM relay.mend_numbering();  -- it draws numbers
    END IF;
    -- A key or a time alone can match in any queue, so a purge takes no undelivered message for those.
    IF action <> 'replay' AND state IS DISTINCT FROM 'delivered' AND (action <> 'purge' OR given ?| '{id,queue,state}') THEN
        parts := parts || '{waiting}'::text[];
    END IF;
    IF action IN ('replay', 'purge') AND coalesce(state, 'delivered') = 'delivered' THEN
        parts := parts || '{receipts,history}'::text[];
    END IF;
    IF action = 'purge' AND 'history' = ANY (parts) AND NOT dry_run THEN
        PERFORM relay.note_outdated(selection, condition);
    ELSIF guards_newest THEN
        superseded := relay.superseded(action, condition, target);
        parts := parts || CASE WHEN dry_run THEN '{}' ELSE '{newest}' END::text[];
    END IF;
    RETURN jsonb_build_object('parts', parts, 'first_seq', relay.last_drawn() + 1, 'superseded', superseded::text,
                              'left_alone', (SELECT coalesce(sum(upper(run) - lower(run)), 0) FROM unnest(superseded) run));
END $$;

-- Does a bounded share of retry, discard, move, replay or purge. Call it again, in a new transaction, with the
-- `progress` that it returned, until that is null. Messages sent after the first call, or after the time given
-- as `progress => '{"started": ...}'`, are left alone.
CREATE OR REPLACE FUNCTION relay.act(
    action text, selection jsonb, target text DEFAULT NULL, dry_run boolean DEFAULT false,
    INOUT progress jsonb DEFAULT NULL, OUT count bigint
) LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := coalesce((progress ->> 'started')::timestamptz, clock_timestamp());
    condition text := format('%s AND m.created_at <= %L', relay.condition(selection), started);
    is_erasure boolean := action = 'purge' AND selection ->> 'key' IS NOT NULL AND NOT jsonb_strip_nulls(selection) ?| '{id,state}';
    -- Under another number or in another state, a message of a Kafka transaction would be published twice.
    avoids_pending boolean := action IN ('discard', 'move') AND NOT dry_run;
    beginning CONSTANT jsonb := '["", "dead", 0]';
    place jsonb := progress -> 'place';  -- within the first of the parts
    met boolean;
    is_unsure boolean;
    again boolean := progress -> 'again';
BEGIN
    IF progress -> 'parts' IS NULL THEN
        progress := relay.plan_action(action, selection, target, dry_run, condition) || jsonb_build_object('started', started);
    END IF;
    condition := concat_ws(' AND ', condition, 'NOT m.seq <@ ' || quote_literal(progress ->> 'superseded') || '::int8multirange');
    count := 0;
    CASE progress #>> '{parts,0}'
    WHEN 'waiting' THEN
        IF is_erasure THEN  -- its tombstone is what erases the key downstream
            condition := condition || ' AND (m.stage = ''dead'' OR NOT m.tombstone)';
        END IF;
        SELECT * INTO place, count, met FROM relay.act_on_waiting(
            action, condition || CASE WHEN avoids_pending THEN relay.unless_pending() ELSE '' END, target, dry_run,
            selection, coalesce(place, beginning));
        -- A message that changes state moves in the index, perhaps behind the walk: walk until none is met.
        again := again IS TRUE OR met AND NOT dry_run AND action <> 'retry' AND selection ->> 'state' IS NULL;
        IF place IS NULL AND avoids_pending AND NOT again THEN
            again := relay.wait_for_pending(condition);
        END IF;
        IF place IS NULL AND again THEN
            SELECT beginning, false INTO place, again;
        END IF;
    WHEN 'receipts' THEN
        place := coalesce(place, to_jsonb(clock_timestamp()));
        IF NOT relay.act_on_receipts(selection, (place #>> '{}')::timestamptz) THEN
            place := NULL;
            IF action = 'purge' AND NOT dry_run THEN
                PERFORM relay.purge_left_behind(condition);
            END IF;
        END IF;
    WHEN 'history' THEN
        SELECT * INTO place, count
        FROM relay.act_on_delivered(action, condition, target, dry_run, selection, coalesce(place, '["", 0, []]'));
    WHEN 'newest' THEN
        SELECT * INTO place, is_unsure FROM relay.act_on_newest((progress -> 'first_seq')::bigint, started, place);
    ELSE
        progress := NULL;
        RETURN;
    END CASE;
    -- A last call with no part left returns null. Until then the caller can read `left_alone` and `is_unsure`.
    progress := jsonb_strip_nulls(progress || jsonb_build_object(
        'place', place, 'again', again, 'is_unsure', is_unsure,
        'parts', CASE WHEN place IS NULL THEN (progress -> 'parts') - 0 ELSE progress -> 'parts' END));
END $$;
