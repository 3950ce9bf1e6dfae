-- How an operator selects messages. A selection is a JSON object with any of id, queue (a glob), key, state, since and
-- until, and perhaps allow_older. The web page adds is_exact, for a queue that is no glob, and messages' numbers.

-- The queue that a selection names, unless that is a glob.
CREATE OR REPLACE FUNCTION relay.named_queue(selection jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN selection ? 'is_exact' OR selection ->> 'queue' !~ '[*?]' THEN selection ->> 'queue' END;

CREATE OR REPLACE FUNCTION relay.selected_numbers(selection jsonb) RETURNS bigint[] LANGUAGE sql IMMUTABLE
RETURN (SELECT array_agg(number::bigint) FROM jsonb_array_elements_text(selection -> 'numbers') number);

-- A selection as a condition on the row `m`, with its values as literals so that the planner can use them.
CREATE OR REPLACE FUNCTION relay.condition(selection jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    s jsonb := jsonb_strip_nulls(selection);
    selected record := relay.selected_key(s ->> 'key');
BEGIN
    IF s - '{id,queue,key,state,since,until,allow_older,is_exact,numbers}'::text[] <> '{}' THEN
        PERFORM relay.refuse('a selection takes only id, queue, key, state, since, until and allow_older');
    ELSIF s ->> 'state' NOT IN ('scheduled', 'ready', 'leased', 'retrying', 'blocked', 'dead', 'delivered') THEN
        PERFORM relay.refuse(format('%L is not a state', s ->> 'state'));
    END IF;
    RETURN concat_ws(' AND ', 'true',
        'm.id = ' || quote_literal(s ->> 'id'),
        coalesce('m.queue = ' || quote_literal(relay.named_queue(s)), 'relay.matches(m.queue, ' || quote_literal(s ->> 'queue') || ')'),
        'm.seq = ANY (' || quote_literal(relay.selected_numbers(s)) || ')',
        'm.key = ' || quote_literal(selected.key),
        'relay.key_name(m.key, m.key_bytes) = ' || quote_literal(selected.name),
        'm.state = ' || quote_literal(s ->> 'state'),
        CASE s ->> 'state' WHEN 'dead' THEN 'm.stage = ''dead''' WHEN 'scheduled' THEN 'm.stage = ''scheduled'''
                           WHEN 'retrying' THEN 'm.due_at IS NOT NULL' WHEN 'leased' THEN 'm.stage = ''pull''' END,
        'coalesce(m.delivered_at, m.created_at) >= ' || quote_literal(s ->> 'since'),
        'coalesce(m.delivered_at, m.created_at) <= ' || quote_literal(s ->> 'until'));
END $$;

CREATE OR REPLACE FUNCTION relay.as_replayed(headers jsonb, queue text) RETURNS jsonb LANGUAGE sql STABLE
RETURN coalesce(headers, '{}') || jsonb_build_object('relay-replay', queue);

-- A condition on the row `m` of history. A copy that was replayed into its own queue is there beside its original.
CREATE OR REPLACE FUNCTION relay.is_original() RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'm.headers ->> ''relay-replay'' IS DISTINCT FROM m.queue';

-- Undelivered messages in their order, then delivered ones, newest first.
CREATE OR REPLACE FUNCTION relay.find(selection jsonb, most integer DEFAULT 50) RETURNS SETOF relay.messages
LANGUAGE plpgsql STABLE SET enable_sort = off AS $$
DECLARE
    query text := 'SELECT id, queue, key, payload::jsonb, payload_bytes, tombstone, headers, state, attempts, last_error, '
                  'created_at, deliver_at, retry_at, delivered_at, seq, coalesce(version, seq) AS version, traceback, '
                  'key_bytes FROM %s m WHERE %s ORDER BY %s LIMIT $1';
    newest_first text := 'delivered_at DESC, seq DESC';
    listed integer;
BEGIN
    RETURN QUERY EXECUTE format(query, 'relay.waiting', relay.condition(selection), 'queue, stage, seq')
    USING CASE selection ->> 'state' WHEN 'delivered' THEN 0 ELSE most END;
    GET DIAGNOSTICS listed = ROW_COUNT;
    IF coalesce(selection ->> 'state', 'delivered') = 'delivered' THEN
        RETURN QUERY EXECUTE format(
            'SELECT * FROM ((%s) UNION ALL (%s)) delivered ORDER BY %s LIMIT $1',
            format(query, 'relay.receipted', 'is_shown AND ' || relay.condition(selection), newest_first),
            format(query, 'relay.archived', relay.condition(selection), newest_first), newest_first)
        USING most - listed;
    END IF;
END $$;
