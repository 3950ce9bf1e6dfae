"""Each queue's rate and lag over the last hour, and the shapes of their charts."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Literal, NamedTuple

from relay.store.operating import QueueStatus

Figure = Literal["rate", "lag"]

KEPT_FOR = 3600
PAST_STEP = 10  # the span that `relay status` takes a rate over
WIDTH, HEIGHT = 600, 100  # of a chart, in its own units
_SAMPLE_GAP = 4
_SHORTEST_SPAN = 60
_LONGEST_LINE = 90  # samples that are further apart are not joined, since the database was away between them


class Sample(NamedTuple):
    at: float
    figures: Mapping[Figure, Mapping[str, float]]  # by queue, without the zeros


class Chart(NamedTuple):
    line: str  # SVG paths
    area: str
    top: float
    peak: float
    seconds: float


class Trends:
    def __init__(self) -> None:
        self._samples: deque[Sample] = deque()

    def add(self, at: float, queues: Iterable[QueueStatus]) -> None:
        rates = {queue["queue"]: rate for queue in queues if (rate := queue["delivered_per_second"])}
        lags = {queue["queue"]: lag for queue in queues if (lag := queue["oldest_due_seconds"])}
        if len(self._samples) > 1 and self._samples[-1].at - self._samples[-2].at < _SAMPLE_GAP:
            self._samples.pop()
        self._samples.append(Sample(at, {"rate": rates, "lag": lags}))
        while self._samples[0].at < at - KEPT_FOR:
            self._samples.popleft()

    def add_past(self, rates: Mapping[int, Mapping[str, float]]) -> None:
        """History tells the rates from before the first sample, by steps ago, but not the lags."""
        if self._samples:
            first = self._samples[0].at
            for ago in range(1, max(rates, default=0) + 1):
                self._samples.appendleft(Sample(first - ago * PAST_STEP, {"rate": rates.get(ago, {})}))

    def chart(self, figure: Figure, queue: str, longest: float) -> Chart:
        """It spans what is known, up to the last `longest` seconds."""
        end = self._samples[-1].at if self._samples else 0
        recent = takewhile(lambda sample: end - sample.at <= longest, reversed(self._samples))
        points = [(end - at, figures[figure].get(queue, 0)) for at, figures in recent if figure in figures]
        seconds = max(_SHORTEST_SPAN, points[-1][0] if points else 0)
        peak = max((value for _, value in points), default=0)
        top = _round_up(peak)
        runs: list[list[tuple[str, str]]] = []
        previous = -math.inf
        for age, value in points:
            if age - previous > _LONGEST_LINE:
                runs.append([])
            runs[-1].append((f"{WIDTH * (1 - age / seconds):.0f}", f"{HEIGHT * (1 - max(value, 0) / top):.1f}"))
            previous = age
        lines = ["M" + "L".join(f"{x} {y}" for x, y in run) + "h0" for run in runs]
        areas = [f"{line}V{HEIGHT}H{run[0][0]}Z" for line, run in zip(lines, runs, strict=True)]
        return Chart("".join(lines), "".join(areas), top, peak, seconds)


def _round_up(value: float) -> float:
    """To a number whose half reads well too."""
    unit = 10.0 ** math.floor(math.log10(max(value, 1)))
    return next(unit * step for step in (1, 2, 4, 6, 8, 10) if unit * step >= value)
