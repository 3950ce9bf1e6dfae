-- Feeds relay.outbox from the outboxevent table that Debezium reads today. See docs/leaving-debezium.md.
-- It runs in the inserting transaction, so it also works if that transaction deletes the row again.

CREATE FUNCTION outboxevent_to_relay() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    key text := NEW.aggregateid;
    value text := NEW.payload;
BEGIN
    -- JsonConverter writes the key and the payload as JSON strings, and a quoted key has another partition.
    IF TG_ARGV[0] = 'JsonConverter' THEN
        key := to_json(key);
        value := coalesce(to_json(value), 'null');
    END IF;
    INSERT INTO relay.outbox (id, queue, key, payload_bytes, tombstone)
    VALUES (NEW.id, 'outbox.event.' || NEW.aggregatetype, key, convert_to(value, 'UTF8'), value IS NULL);
    RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION outboxevent_to_relay FROM PUBLIC;

-- Name the converter that your connector uses: StringConverter, or JsonConverter with schemas.enable=false.
CREATE TRIGGER to_relay AFTER INSERT ON outboxevent
FOR EACH ROW EXECUTE FUNCTION outboxevent_to_relay('StringConverter');
