-- Exactly once. A relay writes a pending receipt before it opens a Kafka transaction, and drops it before it opens the
-- next on that id unless the transaction was committed. So of an id's pending receipts, only the last is ever in doubt.

-- Tells this database from its copies, which have the same rows and must not use the same transactional ids.
CREATE OR REPLACE FUNCTION relay.place() RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    place text := concat_ws(' ', (SELECT oid FROM pg_database WHERE datname = current_database()),
                            inet_server_addr(), inet_server_port());
BEGIN
    RETURN concat_ws(' ', place, (pg_control_system()).system_identifier);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported THEN
    RETURN place;
END $$;

-- Gives the relay a transactional id: one that a relay has left, if there is one. `claim` makes the call safe to repeat,
-- and `old` is an id never to use again. The group is new after each start of the server, so that even a copy at the
-- same address cannot overwrite a token. No row if the relay is no longer a member. Skips locked rows.
CREATE OR REPLACE FUNCTION relay.claim_transactional_id(me uuid, claim uuid, cluster text, prefix text, old text)
RETURNS TABLE (transactional_id text, marker_group text) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    IF NOT relay.begin_as_member(me, is_durable => true) THEN
        RETURN;
    END IF;
    UPDATE relay.transactional_ids t SET place = 'retired' WHERE t.id = old AND t.relay = me;
    -- Kafka forgets an id after a week.
    DELETE FROM relay.transactional_ids WHERE id IN (
        SELECT t.id FROM relay.transactional_ids t
        WHERE t.claimed_at < now() - interval '7 days' AND t.place <> relay.place() AND NOT relay.is_member(t.relay)
          AND NOT EXISTS (SELECT FROM relay.pending_receipts p WHERE p.transactional_id = t.id)
        FOR UPDATE SKIP LOCKED);
    transactional_id := coalesce(
        (SELECT t.id FROM relay.transactional_ids t WHERE t.claim = claim),
        (SELECT t.id FROM relay.transactional_ids t
         WHERE t.cluster = cluster AND t.place = relay.place() AND starts_with(t.id, prefix) AND NOT relay.is_member(t.relay)
           AND NOT EXISTS (SELECT FROM relay.pending_receipts p WHERE p.transactional_id = t.id)
           AND t.claim = (SELECT s.claim FROM relay.transactional_ids s WHERE s.id = t.id)  -- not just taken by another
         ORDER BY t.claimed_at DESC LIMIT 1 FOR UPDATE OF t SKIP LOCKED),
        prefix || left(md5(gen_random_uuid()::text), 16));
    INSERT INTO relay.transactional_ids VALUES (transactional_id, cluster, relay.place(), me, claim, now(), 0)
    ON CONFLICT (id) DO UPDATE SET relay = me, claim = excluded.claim, claimed_at = excluded.claimed_at, dropped_token = 0
    WHERE transactional_ids.claim <> excluded.claim;
    marker_group := format('%s.%s', transactional_id, left(md5(extract(epoch FROM pg_postmaster_start_time())::text), 6));
    RETURN NEXT;
END $$;

-- Commits only once it is on disk, and on a synchronous standby. No row if the id is no longer this member's.
CREATE OR REPLACE FUNCTION relay.write_pending(
    me uuid, id text, marker_group text, marker_topics text[], token bigint,
    queues text[], seqs int8multirange[], counts integer[], keep_seconds float8[], is_of_log boolean DEFAULT false
) RETURNS SETOF boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    IF relay.begin_as_member(me, is_durable => true) THEN
        -- A repeat writes again, so that it too waits for the disk.
        RETURN QUERY
        INSERT INTO relay.pending_receipts
        SELECT t.id, token, marker_group, marker_topics, now(), queues, seqs, counts, keep_seconds, is_of_log
        FROM relay.transactional_ids t WHERE t.id = id AND t.relay = me AND t.dropped_token < token FOR SHARE
        ON CONFLICT ON CONSTRAINT pending_receipts_pkey DO UPDATE SET written_at = excluded.written_at
        RETURNING true;
    END IF;
END $$;

-- It also keeps a write that the network delivers late from bringing the receipt back, to pass for committed.
CREATE OR REPLACE FUNCTION relay.drop_pending(me uuid, id text, token bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF relay.begin_as_member(me) THEN
        UPDATE relay.transactional_ids t SET dropped_token = greatest(dropped_token, drop_pending.token)
        WHERE t.id = drop_pending.id AND t.relay = me;
        DELETE FROM relay.pending_receipts p WHERE p.transactional_id = id AND p.token = drop_pending.token;
    END IF;
END $$;

-- The pending receipts of relays that have gone. Plan: the few ids, then the primary key.
CREATE OR REPLACE VIEW relay.in_doubt AS
SELECT t.cluster, p.* FROM (
    SELECT id, cluster FROM relay.transactional_ids WHERE relay IS NOT NULL AND NOT relay.is_member(relay) OFFSET 0
) t, LATERAL (SELECT * FROM relay.pending_receipts WHERE transactional_id = t.id OFFSET 0) p;

-- The last transaction of each id that keeps one of these queues waiting.
CREATE OR REPLACE FUNCTION relay.doubts(queues text[])
RETURNS TABLE (transactional_id text, cluster text, marker_group text, marker_topics text[], token bigint)
LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    SELECT DISTINCT ON (transactional_id) transactional_id, cluster, marker_group, marker_topics, token FROM relay.in_doubt
    WHERE transactional_id IN (SELECT d.transactional_id FROM relay.in_doubt d, unnest(d.queues) q
                               WHERE q IN (SELECT unnest(doubts.queues)))
    ORDER BY transactional_id, token DESC;
END $$;

-- Turns the id's pending receipts into real ones, the last only if it was committed, and frees the id. It does nothing
-- if another has done so first. With no token it takes the last to have failed: an operator's way out.
CREATE OR REPLACE FUNCTION relay.resolve_doubt(id text, token bigint, is_committed boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    last bigint;
BEGIN
    PERFORM FROM relay.transactional_ids t WHERE t.id = id FOR UPDATE;
    last := (SELECT max(d.token) FROM relay.in_doubt d WHERE d.transactional_id = id);
    IF (last = coalesce(token, last)) IS NOT TRUE THEN
        RETURN false;
    END IF;
    PERFORM CASE WHEN p.is_of_log THEN relay.note_committed_changes(p.queues, p.seqs)
                 ELSE relay.write_receipts(p.queues, p.seqs, p.counts, p.keep_seconds) END
    FROM relay.pending_receipts p WHERE p.transactional_id = id AND (p.token < last OR is_committed);
    DELETE FROM relay.pending_receipts p WHERE p.transactional_id = id;
    UPDATE relay.transactional_ids t SET relay = NULL WHERE t.id = id;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION relay.give_up_transaction(transactional_id text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT relay.resolve_doubt(transactional_id, NULL, false) THEN
        PERFORM relay.refuse(format('no transaction of %L is in doubt', transactional_id));
    END IF;
END $$;
