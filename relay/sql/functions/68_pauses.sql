-- Pausing and resuming queues, by name or glob.

CREATE OR REPLACE FUNCTION relay.pause(queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.check_queue_name(queue);
    INSERT INTO relay.pauses VALUES (queue) ON CONFLICT DO NOTHING;
END $$;

-- Lifts the pauses that the name or glob covers. `still_paused_by` are wider ones that cover it in turn.
CREATE OR REPLACE FUNCTION relay.resume(queue text, OUT resumed text[], OUT still_paused_by text[])
LANGUAGE plpgsql AS $$
BEGIN
    WITH lifted AS (DELETE FROM relay.pauses WHERE relay.matches(pattern, queue) RETURNING pattern)
    SELECT ARRAY(SELECT pattern FROM lifted ORDER BY 1) INTO resumed;
    still_paused_by := ARRAY(SELECT pattern FROM relay.pauses WHERE relay.matches(queue, pattern) ORDER BY 1);
END $$;

CREATE OR REPLACE FUNCTION relay.lift_pause(pattern text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM relay.pauses p WHERE p.pattern = lift_pause.pattern;
END $$;
