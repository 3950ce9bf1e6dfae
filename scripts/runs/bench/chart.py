"""Draws the drain rates."""

from pathlib import Path

from matplotlib import pyplot

from runs.bench.rig import Results

_CASES = {
    "drain": "240 bytes",
    "headers": "Two more headers",
    "4kib": "4 KiB",
    "100kib": "100 KiB",
    "distant": "48 partitions, 5 ms away",
    "queues": "200 queues",
}
_BARS = ((-0.28, "relay", "#1f6feb"), (0, "relay, exactly once", "#79b8ff"), (0.28, "Debezium, tuned", "#9aa4b2"))


def draw(results: dict[str, Results], path: Path) -> None:
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    cases = [case for case in _CASES if case in results]
    for shift, name, colour in _BARS:
        rates = [results[case][name]["msg/s"] for case in cases]
        ratios = [rate / results[case]["Debezium, tuned"]["msg/s"] for rate, case in zip(rates, cases, strict=True)]
        bars = axes.barh([n + shift for n in range(len(cases))], ratios, 0.26, color=colour, label=name)
        axes.bar_label(bars, [f"{rate:,.0f}/s" for rate in rates], padding=3, fontsize=9)
    axes.set_yticks(range(len(cases)), [_CASES[case] for case in cases])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("Drain rate, as a multiple of tuned Debezium's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
