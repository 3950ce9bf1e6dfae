"""Two banks send each other money while their relays, their consumers and the broker are killed at random."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal
from random import Random

import psycopg

from runs.examples import EXAMPLES, Receiver, killing, load, read_again, report
from stack.daemon import Relay
from stack.kafka import Kafka
from stack.postgres import Postgres, sql
from stack.process import exit_on_sigterm, wait_for

OTHER = {"north": "south", "south": "north"}
ACCOUNTS, OPENING = 1000, 1000
_EACH_BALANCE_ADDS_UP = f"""
SELECT bool_and(balance = {OPENING} - coalesce(paid, 0) + coalesce(got, 0)) FROM accounts
LEFT JOIN (SELECT payer AS id, sum(amount) AS paid FROM transfers WHERE status = 'completed' GROUP BY 1) p USING (id)
LEFT JOIN (SELECT payee AS id, sum(amount) AS got FROM credits WHERE accepted GROUP BY 1) g USING (id)
"""


def submit(bank: str, url: str, count: int, random: Random) -> None:
    request = load("transfer/bank.py")["request"]
    with psycopg.connect(url, autocommit=True) as connection:
        for number in range(count):
            payer, payee = random.randrange(ACCOUNTS), random.randrange(ACCOUNTS)
            amount = Decimal(random.randrange(1, 20_000)) / 100
            for _ in range(2 if random.random() < 0.1 else 1):  # a customer who clicks twice
                with connection.transaction():
                    request(connection, bank, f"r{number}", payer, OTHER[bank], payee, amount)


def main() -> int:
    parser = argparse.ArgumentParser("examples/transfer/run", description=__doc__)
    parser.add_argument("--transfers", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    exit_on_sigterm()
    started = time.monotonic()
    with ExitStack() as stack:
        postgres, kafka = stack.enter_context(Postgres()), stack.enter_context(Kafka())
        urls = {bank: postgres.create_database(bank) for bank in OTHER}
        topics = {bank: (f"{bank}.requests", f"{bank}.answers") for bank in OTHER}
        relays, receivers = [], {}
        for bank, url in urls.items():
            sql(url, (EXAMPLES / "transfer/schema.sql").read_text())
            sql(url, f"INSERT INTO accounts SELECT n, {OPENING}, n % 20 > 0 FROM generate_series(0, {ACCOUNTS - 1}) n")
            kafka.create_topics(topics[bank], 3)
            relays.append(stack.enter_context(Relay(url, kafka.bootstrap, lease="2s")))
            receivers[bank] = stack.enter_context(Receiver("transfer/bank.py", bank, url=url, kafka=kafka))

        def ids(bank: str, source: str) -> set[tuple[str, Decimal]]:
            return set(sql(urls[bank], f"SELECT request_id, amount FROM {source}"))

        print(f"Sending {options.transfers:,} transfers...", flush=True)
        with (
            killing([*relays, *receivers.values(), *kafka.brokers], options.seed) as kills,
            ThreadPoolExecutor() as pool,
        ):
            half = options.transfers // 2
            list(pool.map(lambda bank: submit(bank, urls[bank], half, Random(f"{options.seed} {bank}")), OTHER))
        unsettled = "transfers WHERE status = 'in_progress'"
        wait_for(lambda: not any(ids(bank, unsettled) for bank in OTHER), "every transfer to settle", 300, 0.5)
        print("Reading every topic again from the start...", flush=True)
        for bank in OTHER:
            read_again(kafka, receivers[bank], bank, *topics[bank])

        for bank, url in urls.items():
            print(f"{bank}: {dict(sql(url, 'SELECT status, count(*) FROM transfers GROUP BY 1 ORDER BY 1'))}")
        money = sum(sql(url, "SELECT sum(balance) FROM accounts")[0][0] for url in urls.values())
        checks = {
            f"the banks still hold {money:,} between them": money == 2 * ACCOUNTS * OPENING,
            "each request was booked once": all(len(ids(bank, "transfers")) == half for bank in OTHER),
            "each balance is its opening, less its completed transfers, plus its credits": all(
                sql(url, _EACH_BALANCE_ADDS_UP) == [(True,)] for url in urls.values()
            ),
        }
        for status, answer in (("completed", "accepted"), ("refunded", "NOT accepted")):
            checks[f"the {status} transfers are those that the other bank has as {answer.lower()}"] = all(
                set() != ids(bank, f"transfers WHERE status = '{status}'") == ids(other, f"credits WHERE {answer}")
                for bank, other in OTHER.items()
            )
    return report(checks, started, kills)


if __name__ == "__main__":
    raise SystemExit(main())
