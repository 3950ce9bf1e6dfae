-- Changes only the catalog, so it takes no longer for a large outbox than for an empty one.

-- A release works on this schema if the version that it was written for is `oldest_served` or later. Null: only this one.
ALTER TABLE relay.migrations ADD oldest_served integer;
UPDATE relay.migrations SET oldest_served = 2 WHERE version = 2;

-- A relay of schema version 1 knows nothing of receipts. Without these it stops at its next query.
DROP FUNCTION IF EXISTS relay.heartbeat, relay.discover, relay.wait_and_fetch, relay.fetch, relay.fetch_retries,
    relay.read_page, relay.late_floor, relay.settle, relay.fail, relay.archive, relay.wait, relay.is_closed;
DROP TYPE relay.page;

-- Messages that Kafka has acknowledged, and whose rows are still in the outbox.
CREATE TABLE relay.receipts (
    delivered_at timestamptz,
    keep interval NOT NULL,
    first_seq bigint,
    last_seq bigint NOT NULL,
    count integer NOT NULL,
    -- History has the messages, and only rows that were locked are left to delete.
    is_in_history boolean NOT NULL DEFAULT false,
    queue text COLLATE "C",
    seqs int8multirange NOT NULL,
    PRIMARY KEY (delivered_at, queue, first_seq),
    -- No number is in two receipts, and this index finds the one that has it. With no extension, GiST takes only ranges.
    CONSTRAINT receipts_numbers EXCLUDE USING gist (int8range(hashtext(queue), hashtext(queue), '[]') WITH &&, seqs WITH &&)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false,
    toast_tuple_target = 8160  -- left uncompressed, since `seqs` is searched once for each row
);

-- Why the last publish failed, as a name that code can rely on. `last_error` has it in words.
ALTER TABLE relay.outbox ADD cause text;

-- The number that a message first had, once retry, move or replay has given it another. A {seq} header shows this one.
ALTER TABLE relay.outbox ADD version bigint;
ALTER TYPE relay.delivered ADD ATTRIBUTE version bigint;

-- The last that has been removed from each queue's history. The queue '' stands for all.
CREATE TABLE relay.pruned (queue text COLLATE "C" PRIMARY KEY, delivered_at timestamptz NOT NULL, last_seq bigint NOT NULL);
-- Version 1 kept no such note, so unless the first message is still there, nothing older than its history is vouched for.
INSERT INTO relay.pruned
SELECT '', coalesce(oldest.delivered_at - interval '1 microsecond', now()), coalesce(oldest.first_seq - 1, last_seq)
FROM pg_sequence_last_value('relay.seq') last_seq
LEFT JOIN (SELECT delivered_at, first_seq FROM relay.history ORDER BY delivered_at LIMIT 1) oldest ON true
WHERE coalesce(oldest.first_seq > 1, last_seq IS NOT NULL);

-- What a relay last found out about a queue's topic.
CREATE TABLE relay.destinations (
    queue text COLLATE "C" PRIMARY KEY,
    topic text NOT NULL,
    delivery text NOT NULL,
    reason text NOT NULL,
    is_compacted boolean
);

-- The versions of stored messages whose keys had a newer one on a compacted topic, which a purge has removed.
CREATE TABLE relay.outdated (topic text NOT NULL, versions int8multirange NOT NULL);

-- Logged, unlike relay.relays: whoever comes after a crash must know which ids to fence.
CREATE TABLE relay.transactional_ids (
    id text COLLATE "C" PRIMARY KEY,
    cluster text NOT NULL,
    place text NOT NULL,  -- see relay.place()
    relay uuid,
    claim uuid NOT NULL,
    claimed_at timestamptz NOT NULL,
    dropped_token bigint NOT NULL  -- the highest, since it was claimed
);
-- What a Kafka transaction delivers if it is committed. It commits `token` as an offset of the marker's group and topics.
CREATE TABLE relay.pending_receipts (
    transactional_id text COLLATE "C",
    token bigint,
    marker_group text NOT NULL,
    marker_topics text[] NOT NULL,
    written_at timestamptz NOT NULL,
    queues text[] NOT NULL, seqs int8multirange[] NOT NULL, counts integer[] NOT NULL, keep_seconds float8[] NOT NULL,
    PRIMARY KEY (transactional_id, token)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000,
    vacuum_truncate = false, toast.vacuum_truncate = false
);

ALTER TABLE relay.relays
    ADD joined_at timestamptz NOT NULL DEFAULT now(),
    ADD renewed_at timestamptz NOT NULL DEFAULT now(),
    ADD is_able boolean NOT NULL DEFAULT true,  -- false while it leaves its share to the others
    ADD troubles jsonb NOT NULL DEFAULT '[]';
ALTER TABLE relay.leases RENAME TO lanes;

-- A row of what relay.fetch() and relay.review() return: a message, or in the last row only a summary.
CREATE TYPE relay.fetched AS (
    seq bigint, key text, payload json, payload_bytes bytea, id uuid, headers jsonb, size integer, created_at timestamptz,
    version bigint,
    flags integer,  -- the sum of 1 if it has failed before, and 2 if it cannot be given in UTF-8
    summary jsonb
);

-- For workers. `lapses` counts the leases that ran out, and `excused` the attempts that max_attempts leaves out.
-- `alone_with` is the last lease token under which the message ran with nothing beside it.
ALTER TABLE relay.outbox ADD lapses integer, ADD excused integer, ADD alone_with uuid, ADD traceback text;
ALTER TABLE relay.seen ADD seen_at timestamptz NOT NULL DEFAULT now();

-- A table can feed several queues, by trigger or from the log.
DROP FUNCTION IF EXISTS relay.capture, relay.uncapture, relay.backfill, relay.captured, relay.drop_capture_functions,
    relay.outdated_captures;
DROP FUNCTION IF EXISTS relay.act_on_waiting;
ALTER TABLE relay.captures
    DROP CONSTRAINT captures_pkey, ADD PRIMARY KEY (source, queue),
    ADD via text NOT NULL DEFAULT 'trigger',
    ADD envelope boolean NOT NULL DEFAULT false,
    ADD era integer NOT NULL DEFAULT 0,  -- see relay.first_version()
    ADD key_size integer,  -- in columns; null while it still has the trigger that release 0.1.0 made
    ADD parts regclass[] NOT NULL DEFAULT '{}',  -- the table and its partitions
    -- The rest is for the log.
    ADD attnums smallint[], ADD types text[],  -- as relay.bound_columns() lists them
    ADD layout jsonb,  -- the table's columns, at a time no later than the stream's position
    ADD since pg_lsn,  -- it takes the changes that were committed from here on; none if null
    ADD tag uuid NOT NULL DEFAULT '00000000-0000-0000-0000-000000000000',  -- part of each of its messages' ids
    ADD gap text;  -- why some changes were not sent
UPDATE relay.captures SET parts = ARRAY(SELECT source UNION SELECT relid FROM pg_partition_tree(source))
WHERE tables = greatest(1, (SELECT count(*) FROM pg_partition_tree(source)));
ALTER TABLE relay.captures DROP tables;

-- Captured rows whose last change could not be a message.
CREATE TABLE relay.unsent (
    capture integer,
    digest bigint,  -- of the whole key
    key text NOT NULL,  -- its beginning
    problem text NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (capture, digest)
);

-- How far the log has been read. Its changes are numbered in their order, the same each time that they are read.
CREATE TABLE relay.stream (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    era integer NOT NULL DEFAULT 0,
    slot name,
    publication oid,  -- a restore makes it anew, and renumbers the tables' columns too
    lsn pg_lsn,  -- where reading begins again; null while the slot is being made or dropped
    counted bigint NOT NULL DEFAULT 0,  -- the last number before `lsn`
    handled bigint NOT NULL DEFAULT 0,  -- the changes up to this number are in Kafka or in the outbox
    reader uuid,
    server_started_at timestamptz,  -- when the reader claimed it
    made_full regclass[] NOT NULL DEFAULT '{}'  -- the tables whose replica identity is to be set back
);
INSERT INTO relay.stream DEFAULT VALUES;
-- Changes past `handled` that a reader which has gone did commit to Kafka.
CREATE TABLE relay.committed_changes (queue text COLLATE "C" PRIMARY KEY, numbers int8multirange NOT NULL);
ALTER TABLE relay.pending_receipts ADD is_of_log boolean NOT NULL DEFAULT false;  -- then `seqs` are changes' numbers
-- Always empty: a row is put in and taken out again, to reach the reader through the log. With no `rows`, it says
-- that the captures have changed.
CREATE TABLE relay.log_notes (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), capture integer, rows text)
WITH (vacuum_truncate = false, toast.vacuum_truncate = false);
ALTER TABLE relay.log_notes ALTER rows SET STORAGE EXTERNAL;

-- The workers and inboxes that are running.
CREATE UNLOGGED TABLE relay.receivers (
    number integer PRIMARY KEY,  -- also the first key of an advisory lock in each of its handlers' transactions
    expires_at timestamptz NOT NULL,
    name text NOT NULL,
    consumer_group text,  -- null for a worker
    queues text[] NOT NULL,
    topics text[] NOT NULL,
    running integer NOT NULL,
    troubles jsonb NOT NULL
);

-- The record at which an inbox last took a partition up. If it is there again and again, it is ending the process.
CREATE TABLE relay.starts (
    scope text COLLATE "C",
    partition integer,
    record text NOT NULL,
    count integer NOT NULL,
    PRIMARY KEY (scope, partition)
);
-- The records that an operator has asked to be set aside, until their inboxes have done so.
CREATE TABLE relay.skips (
    scope text COLLATE "C",
    partition integer,
    "offset" bigint,
    asked_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (scope, partition, "offset")
);

CREATE TABLE relay.schedules (
    name text COLLATE "C" PRIMARY KEY,
    cron text NOT NULL,
    timezone text NOT NULL,
    since timestamptz NOT NULL,  -- when it got that expression and zone
    next_at timestamptz,  -- null until a relay or a receiver has worked it out
    error text,
    queue text NOT NULL,
    key text,
    headers jsonb,
    payload json NOT NULL
);

-- A binary key. Whoever may write `key` may write this too.
ALTER TABLE relay.outbox ADD key_bytes bytea;
ALTER TABLE relay.outbox ALTER key_bytes SET STORAGE MAIN;
ALTER TYPE relay.delivered ADD ATTRIBUTE key_bytes bytea;
ALTER TYPE relay.received ADD ATTRIBUTE key_bytes bytea;
ALTER TYPE relay.fetched ADD ATTRIBUTE key_bytes bytea;
DO $$
DECLARE
    held record;
BEGIN
    FOR held IN
        SELECT acl.* FROM pg_catalog.pg_attribute, aclexplode(attacl) acl
        WHERE attrelid = 'relay.outbox'::regclass AND attname = 'key'
    LOOP
        EXECUTE format('GRANT %s (key_bytes) ON relay.outbox TO %s', held.privilege_type,
                       CASE held.grantee WHEN 0 THEN 'PUBLIC' ELSE held.grantee::regrole::text END);
    END LOOP;
END $$;
