"""Measures the relay beside Debezium and others, on one private PostgreSQL and one Kafka broker."""

import argparse
import json
import sys
from contextlib import ExitStack
from pathlib import Path

from runs.bench import changes, databases, drains, interfaces, live, receiving, web
from runs.bench.rig import Results, Rig
from stack.process import exit_on_sigterm

CASES = drains.CASES | live.CASES | receiving.CASES | interfaces.CASES | changes.CASES | databases.CASES | web.CASES


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"all, in about two hours, or some of: {' '.join(CASES)}"
    )
    parser.add_argument("--runs", type=int, default=3, help="alternating runs to take the median of")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes, for a quick look")
    parser.add_argument("--chart", type=Path, help="draw the drain rates into this PNG")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    exit_on_sigterm()
    results: dict[str, Results] = {}
    with ExitStack() as stack:
        rig = Rig(stack, options.runs, options.scale)
        for name in options.cases or CASES:
            print(name, file=sys.stderr, flush=True)
            results[name] = CASES[name](rig)
            print(json.dumps({name: results[name]}, ensure_ascii=False), flush=True)
            if options.chart and name in drains.CASES:
                from runs.bench import chart

                chart.draw(results, options.chart)


main()
