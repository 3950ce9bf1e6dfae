"""Starts a private PostgreSQL and Kafka, runs the relay and a small shop, and shows the records arriving."""

import argparse
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from stack.kafka import Kafka
from stack.postgres import Postgres
from stack.process import Program, exit_on_sigterm, free_port
from stack.web import Web

ROOT = Path(__file__).parents[2]
TOPIC = "shop.orders"
COMMITTED = 4  # what examples/shop.py sends, less what it rolls back


def main() -> None:
    parser = argparse.ArgumentParser("scripts/demo", description=__doc__)
    parser.add_argument("--stay", action="store_true", help="stay up as a dev stack, with the web page, until Ctrl-C")
    stay = parser.parse_args().stay
    exit_on_sigterm()
    print("Starting PostgreSQL and Kafka on loopback...", flush=True)
    with Postgres() as postgres, Kafka() as kafka:
        kafka.create_topic(TOPIC)
        settings = {
            "DATABASE_URL": postgres.create_database("shop", migrated=False),
            "KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap,
            "RELAY_CONFIG": str(ROOT / "config/relay.yaml"),
            "RELAY_HTTP": f"127.0.0.1:{free_port()}",
        }
        os.environ.update(settings)
        subprocess.run([sys.executable, "-m", "relay", "migrate"], check=True)
        with Program(sys.executable, "-m", "relay", "run") as relay:
            consumer = kafka.consumer(list(kafka.ends(TOPIC)))
            subprocess.run([sys.executable, ROOT / "examples/shop.py"], check=True)
            for _ in range(COMMITTED):
                record = consumer.poll(30)
                if record is None:
                    raise SystemExit(f"A record did not arrive. The relay's log:\n{relay.log}")
                key, value = (record.key() or b"").decode(), (record.value() or b"").decode()
                print(f"kafka: {TOPIC}[{record.partition()}] key={key} {value}", flush=True)
            consumer.close()
            time.sleep(0.2)
            print("\n$ relay list", flush=True)
            subprocess.run([sys.executable, "-m", "relay", "list"], check=True)
            if stay:
                stay_up(settings)
    print("\nThe rolled-back orders were never published. The servers have stopped.")


def stay_up(settings: dict[str, str]) -> None:
    with Program(sys.executable, ROOT / "examples/busy_shop.py"), Web() as web:
        print(f"\nThe shop goes on trading, with a few troubles to mend. See them at\n\n  {web.sign_in_link}")
        print("\nThe stack is up until Ctrl-C. To use it from another terminal:\n")
        print(*(f"  export {name}={value}" for name, value in list(settings.items())[:3]), sep="\n")
        print(f"  export PATH={Path(sys.executable).parent}:$PATH")
        print(
            """  psql $DATABASE_URL -c "SELECT relay.send('orders', '{\\"total\\": 12}')"\n  relay status""", flush=True
        )
        threading.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
