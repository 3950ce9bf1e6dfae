"""The usual hand-written relay: lock a batch, produce it, flush, mark it."""

import sys
import time

import psycopg
from confluent_kafka import Producer

url, bootstrap = sys.argv[1:]
producer = Producer({"bootstrap.servers": bootstrap, "acks": "all", "enable.idempotence": True})
with psycopg.connect(url) as connection:
    while True:
        rows = connection.execute(
            "SELECT seq, id::text, aggregatetype, aggregateid, payload FROM outboxevent WHERE sent_at IS NULL "
            "ORDER BY seq LIMIT 2000 FOR UPDATE SKIP LOCKED"
        ).fetchall()
        for _, id, topic, key, payload in rows:
            producer.produce(topic, payload, key, headers={"id": id})
        producer.flush()
        connection.execute("UPDATE outboxevent SET sent_at = now() WHERE seq = ANY (%s)", [[row[0] for row in rows]])
        connection.commit()
        if not rows:
            time.sleep(0.1)
