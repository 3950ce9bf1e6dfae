-- Every logged table has a primary key, so DELETE works under a FOR ALL TABLES publication.

CREATE TABLE relay.settings (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    max_message_bytes integer NOT NULL DEFAULT 1000000
);
INSERT INTO relay.settings DEFAULT VALUES;

-- Numbers messages in the order sent. A cache above 1 would break that order between sessions.
CREATE SEQUENCE relay.seq CACHE 1;

-- push: for a relay to publish. pull: for a receiver to lease. In this order, a message that comes due
-- during a walk of the primary key moves ahead of the walk, not behind it.
CREATE TYPE relay.stage AS ENUM ('dead', 'scheduled', 'push', 'pull');
-- What a failed publish is blamed on. Only 'message' counts toward max_attempts.
CREATE TYPE relay.fault AS ENUM ('message', 'partition', 'topic');

CREATE TABLE relay.outbox (
    -- The transaction id comes first: relay.fetch() relies on whoever holds a number having one.
    seq bigint NOT NULL DEFAULT CASE WHEN pg_current_xact_id() IS NOT NULL THEN nextval('relay.seq') END,
    xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    -- Set by relay.admit().
    stage relay.stage NOT NULL DEFAULT 'push',
    size integer NOT NULL,
    -- Set by the sender.
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    tombstone boolean NOT NULL DEFAULT false,
    queue text COLLATE "C" NOT NULL,
    key text COLLATE "C",
    headers jsonb,
    payload json,
    payload_bytes bytea,
    deliver_at timestamptz,
    -- scheduled: when it is due. push: when a failed publish is tried again; null if none failed.
    -- pull: when it may be leased; null while it is parked behind another message of its key.
    due_at timestamptz,
    attempts integer NOT NULL DEFAULT 0,
    rejections integer NOT NULL DEFAULT 0,
    fault relay.fault,
    last_error text,
    lease_token uuid,
    lease_expires_at timestamptz,
    PRIMARY KEY (queue, stage, seq)
) WITH (
    autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000, autovacuum_vacuum_cost_delay = 0,
    toast.autovacuum_vacuum_scale_factor = 0.02, toast.autovacuum_vacuum_cost_delay = 0,
    -- Giving pages back takes an exclusive lock, which senders would wait for.
    vacuum_truncate = false, toast.vacuum_truncate = false
);

-- A message's place among those of its key. On a pull queue, one that has been leased stays first.
CREATE FUNCTION relay.turn(stage relay.stage, attempts integer, seq bigint) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN CASE WHEN stage = 'pull' AND attempts > 0 THEN 0 ELSE seq END;

-- A message on its plain way to Kafka enters none of these.
CREATE INDEX outbox_due ON relay.outbox (queue, stage, due_at, seq) WHERE due_at IS NOT NULL;
CREATE INDEX outbox_id ON relay.outbox (id) WHERE stage <> 'push';
CREATE INDEX outbox_lease ON relay.outbox (lease_token) WHERE lease_token IS NOT NULL;
-- Unique, so that two messages of one key cannot both be leased, whatever two receivers saw.
CREATE UNIQUE INDEX outbox_key ON relay.outbox
    (queue, key, stage, (CASE WHEN stage = 'pull' AND attempts > 0 THEN 0 ELSE seq END))
    WHERE key IS NOT NULL AND (stage <> 'push' OR due_at IS NOT NULL);

CREATE TYPE relay.delivered AS (
    seq bigint, created_at timestamptz, deliver_at timestamptz, id uuid, attempts integer,
    key text, headers jsonb, payload json, payload_bytes bytea, last_error text
);

-- One row for each delivered batch: compressed together, messages take a quarter of the space of a row each.
CREATE TABLE relay.history (
    delivered_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    first_seq bigint,
    last_seq bigint NOT NULL,
    count integer NOT NULL,
    queue text COLLATE "C",
    messages relay.delivered[],
    PRIMARY KEY (queue, first_seq)
) WITH (autovacuum_vacuum_scale_factor = 0.05, toast.autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX history_time ON relay.history (delivered_at);
CREATE INDEX history_expiry ON relay.history (expires_at);

-- A message that fits in a page once compressed stays in its row, which halves the cost of one of 4 KiB.
ALTER TABLE relay.outbox ALTER queue SET STORAGE MAIN, ALTER key SET STORAGE MAIN, ALTER headers SET STORAGE MAIN,
    ALTER payload SET STORAGE MAIN, ALTER payload_bytes SET STORAGE MAIN;

DO $$ BEGIN
    ALTER TABLE relay.outbox ALTER payload SET COMPRESSION lz4, ALTER payload_bytes SET COMPRESSION lz4;
    ALTER TABLE relay.history ALTER messages SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    -- A server built without lz4. Its other method, pglz, is slower than writing the bytes out.
    ALTER TABLE relay.history ALTER messages SET STORAGE EXTERNAL;
END $$;

-- Unlogged on purpose: a crash or a failover empties these, which tells each relay that what it
-- remembers about sequence numbers and transactions no longer holds, even behind a pooler.
CREATE UNLOGGED TABLE relay.relays (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    server_started_at timestamptz NOT NULL DEFAULT pg_postmaster_start_time(),
    expires_at timestamptz NOT NULL,
    reaches_kafka boolean NOT NULL,
    name text NOT NULL,
    routes text[] NOT NULL
);
CREATE UNLOGGED TABLE relay.leases (
    queue text COLLATE "C",
    relay uuid REFERENCES relay.relays ON DELETE CASCADE,
    lanes bigint NOT NULL DEFAULT 0,  -- a bit for each of the 60 lanes
    PRIMARY KEY (queue, relay)
);

CREATE TABLE relay.pauses (pattern text COLLATE "C" PRIMARY KEY);

CREATE TABLE relay.queues (
    name text COLLATE "C" PRIMARY KEY,
    lease interval NOT NULL,
    retry_initial interval NOT NULL,
    retry_max interval NOT NULL,
    max_attempts integer,
    keep_delivered interval NOT NULL,
    number bigint GENERATED ALWAYS AS IDENTITY
);

-- A message left this key of a pull queue, so the next one may be waiting to be unparked.
CREATE TABLE relay.wakeups (
    queue text COLLATE "C",
    at timestamptz,
    seq bigint,
    key text COLLATE "C" NOT NULL,
    PRIMARY KEY (queue, at, seq)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = false);

-- Where receive() starts its scans. Rows are replaced, not updated, so the newest is found in one
-- step however many old versions an open snapshot keeps.
CREATE UNLOGGED TABLE relay.floors (
    queue text COLLATE "C",
    at timestamptz,
    floor timestamptz NOT NULL,
    mark_at timestamptz NOT NULL,
    mark_xid xid8 NOT NULL,
    swept_at timestamptz NOT NULL,
    PRIMARY KEY (queue, at)
);

CREATE TYPE relay.received AS (
    id uuid, queue text, key text, payload json, payload_bytes bytea, tombstone boolean, headers jsonb,
    deliver_at timestamptz, created_at timestamptz, attempts integer, lease_token uuid, lease_expires_at timestamptz
);

CREATE TABLE relay.seen (
    expires_at timestamptz NOT NULL,
    scope text COLLATE "C",
    id text COLLATE "C",
    PRIMARY KEY (scope, id)
);
CREATE INDEX seen_expiry ON relay.seen (expires_at);

CREATE TABLE relay.versions (
    scope text COLLATE "C",
    key text COLLATE "C",
    version numeric NOT NULL,
    PRIMARY KEY (scope, key)
);

CREATE TABLE relay.captures (
    source regclass PRIMARY KEY,
    number integer GENERATED ALWAYS AS IDENTITY,
    queue text NOT NULL,
    columns text[] NOT NULL,
    tables integer NOT NULL,  -- with its partitions, so that status can tell when one has gone
    backfill_after text[],  -- the last primary key that a backfill has sent
    backfilled bigint NOT NULL DEFAULT 0,
    backfill_done boolean NOT NULL DEFAULT false
);

-- One queue's share of a fetch, a column an array. See relay.fetch().
CREATE TYPE relay.page AS (
    queue text, reached bigint, failed bigint[], bytes bigint,
    seqs bigint[], keys bytea[], "values" bytea[], ids text, headers text, sizes integer[], created float8[]
);
