-- Binary keys. A message that has `key_bytes` has a `key` too, which is what indexes and lanes go by: the same bytes as
-- text if they are text, and otherwise their hex form, such as bytes:00ff.

CREATE OR REPLACE FUNCTION relay.hex_form(bytes bytea) RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'bytes:' || encode(bytes, 'hex');

CREATE OR REPLACE FUNCTION relay.is_hex_form(key text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN key COLLATE "C" LIKE 'bytes:%' AND key COLLATE "C" ~ '^bytes:(?:[0-9a-fA-F]{2})+$';

CREATE OR REPLACE FUNCTION relay.key_text(bytes bytea) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN convert_from(bytes, 'UTF8');
EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
    RETURN relay.hex_form(bytes);
END $$;

-- A text key can look like a hex form. Sharing an order with that other key does no harm, but whatever removes or
-- compares messages goes by this name, which two messages share only if Kafka gets the same bytes.
CREATE OR REPLACE FUNCTION relay.key_name(key text, key_bytes bytea) RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN relay.is_hex_form(key) THEN relay.hex_form(coalesce(key_bytes, convert_to(key, 'UTF8'))) ELSE key END;

-- The `key` and the name of the messages that a selection's key stands for. A hex form stands for its bytes.
CREATE OR REPLACE FUNCTION relay.selected_key(given text, OUT key text, OUT name text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    bytes bytea := CASE WHEN relay.is_hex_form(given) THEN decode(split_part(given, ':', 2), 'hex') END;
BEGIN
    key := coalesce(relay.key_text(bytes), given);
    name := relay.key_name(key, bytes);
END $$;

-- What an operator can read, and give back as a selection's key.
CREATE OR REPLACE FUNCTION relay.shown_key(key text, key_bytes bytea) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE WHEN key_bytes IS NOT NULL AND key ~ '[[:cntrl:]]' THEN relay.hex_form(key_bytes)
                ELSE relay.legible(relay.key_name(key, key_bytes)) END;
END $$;

-- An UPDATE of one of the two columns gives the message that key, whatever the other held.
CREATE OR REPLACE FUNCTION relay.drop_former_key() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.key = OLD.key AND NEW.key_bytes IS DISTINCT FROM OLD.key_bytes THEN
        NEW.key := NULL;
    ELSIF NEW.key IS DISTINCT FROM OLD.key AND NEW.key_bytes = OLD.key_bytes THEN
        NEW.key_bytes := NULL;
    END IF;
    RETURN NEW;
END $$;

-- Triggers fire in the order of their names, and this one comes before `admit`.
CREATE OR REPLACE TRIGGER a_key_is_edited BEFORE UPDATE OF key, key_bytes ON relay.outbox
FOR EACH ROW EXECUTE FUNCTION relay.drop_former_key();
