-- What an erasure needs to know besides its purge. Each of these reads the queues' whole history.

-- The queues whose compacted topics may still hold a value for the selected key: the last of its messages that is
-- known to have gone, or that a purge leaves, is no tombstone. History may not reach back to its value, so a
-- queue that is selected by name counts even if it has no message of the key.
CREATE OR REPLACE FUNCTION relay.lacks_tombstone(selection jsonb) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
DECLARE
    selected record := relay.selected_key(selection ->> 'key');
BEGIN
    RETURN QUERY
    SELECT d.queue FROM relay.destinations d
    WHERE d.is_compacted AND relay.matches(d.queue, coalesce(selection ->> 'queue', '*')) AND coalesce((
        SELECT NOT m.tombstone FROM relay.compacted_messages m WHERE m.topic = d.topic AND m.key_name = selected.name
        ORDER BY m.delivered_at DESC, m.seq DESC LIMIT 1), d.queue = selection ->> 'queue')
    ORDER BY d.queue;
END $$;

-- Other queues that have messages of the selected key which go to the same topic, or were replayed from its queues.
CREATE OR REPLACE FUNCTION relay.copies_elsewhere(selection jsonb) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
DECLARE
    selected record := relay.selected_key(selection ->> 'key');
    glob text := coalesce(selection ->> 'queue', '*');
BEGIN
    RETURN QUERY
    SELECT DISTINCT relay.legible(m.queue) COLLATE "default" FROM relay.messages m
    WHERE glob <> '*' AND relay.key_name(m.key, m.key_bytes) = selected.name AND NOT relay.matches(m.queue, glob) AND (
        relay.matches(m.headers ->> 'relay-replay', glob) OR m.queue IN (
            SELECT other.queue FROM relay.destinations d JOIN relay.destinations other USING (topic)
            WHERE relay.matches(d.queue, glob)));
END $$;

-- The undelivered messages of a selection, by queue. `is_moving`: a relay is there to publish them.
CREATE OR REPLACE FUNCTION relay.undelivered_of(selection jsonb, sent_by timestamptz)
RETURNS TABLE (queue text, tombstones bigint, others bigint, is_moving boolean) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY EXECUTE format($query$
        SELECT relay.legible(queue), count(*) FILTER (WHERE tombstone), count(*) FILTER (WHERE NOT tombstone),
               bool_or(stage = 'push') AND NOT relay.is_off_limits(queue) AND EXISTS (
                   SELECT FROM relay.relays r, unnest(r.routes) route
                   WHERE r.expires_at > statement_timestamp() AND relay.matches(queue, route))
        FROM relay.waiting m WHERE %s AND m.created_at <= $1 GROUP BY queue ORDER BY queue
        $query$, relay.condition(selection)) USING sent_by;
END $$;

-- Removes a key from what is not a message: the notes of pull queues that have none of it left, and its version in the
-- scopes that match the glob, where it goes by one of the `version_keys`. Returns the scopes that still have it, and the
-- captures whose backfill stands at it.
CREATE OR REPLACE FUNCTION relay.erase_traces(
    given text, version_keys text[], scopes text, OUT versions text[], OUT backfills text[]
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    key text := (relay.selected_key(given)).key;
BEGIN
    DELETE FROM relay.wakeups w WHERE w.key = key
      AND NOT EXISTS (SELECT FROM relay.outbox o WHERE o.queue = w.queue AND o.key = key AND o.stage = 'pull');
    UPDATE relay.unsent u SET key = '(erased)' WHERE u.digest = hashtextextended(key, 0);
    DELETE FROM relay.versions v WHERE scopes IS NOT NULL AND v.key = ANY (version_keys) AND relay.matches(v.scope, scopes);
    versions := ARRAY(SELECT DISTINCT v.scope FROM relay.versions v WHERE v.key = ANY (version_keys) ORDER BY 1);
    backfills := ARRAY(SELECT c.source::text FROM relay.captures c WHERE c.backfill_after = ARRAY[key] ORDER BY 1);
END $$;
