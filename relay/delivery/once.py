"""Decides when `relay run --once` has finished."""

import time

from relay.delivery.buffer import Batch, Buffer
from relay.delivery.lanes import ALL_LANES
from relay.delivery.pipeline import Pipeline
from relay.store import reading
from relay.store.queries import Caller

_CHECK_GAP = 0.1
_REVIEWS_TO_BE_SURE = 2  # the first may have begun before the last thing moved


class Once:
    """`patience` is how long it waits for messages that are in another relay's lanes."""

    def __init__(self, pipeline: Pipeline, caller: Caller, patience: float) -> None:
        self._pipeline = pipeline
        self._caller = caller
        self._patience = patience
        self._last: int | None = None  # messages sent after the start are not waited for
        self._checked_at = self._moved_at = time.monotonic()
        self._reviews_when_moved = 0
        self._first_retries: dict[int, Batch] = {}
        self.remaining: dict[str, int] = {}

    def is_over(self) -> bool:
        """True once all that was due has gone, or what is left cannot go now. `remaining` counts the latter."""
        pipeline, now = self._pipeline, time.monotonic()
        if now < self._checked_at + _CHECK_GAP or not pipeline.fetcher.has_searched:
            return False
        self._checked_at = now
        if self._last is None:
            self._last = reading.last_seq(self._caller)

        before, is_working = self.remaining, self._is_working(self._last)
        if not is_working:
            self.remaining = reading.remaining(self._caller, list(pipeline.queues.open), self._last)
            if not self.remaining and not pipeline.queues.is_overflowing:
                return True
        if is_working or self.remaining != before:
            self._moved_at, self._reviews_when_moved = now, pipeline.fetcher.reviews

        lanes = {queue.name: queue.lanes.usable for queue in pipeline.queues.served()}
        is_all_ours = all(lanes.get(name) == ALL_LANES for name in self.remaining) and not pipeline.queues.in_doubt
        if self.remaining and is_all_ours:
            return pipeline.fetcher.reviews >= self._reviews_when_moved + _REVIEWS_TO_BE_SURE
        return now > self._moved_at + self._patience

    def _is_working(self, last: int) -> bool:
        buffers = [queue.buffer for queue in self._pipeline.queues.served() if not queue.buffer.is_off_limits]
        busy = [self._has_work(buffer, last) for buffer in buffers]  # all of them, so that each retry is noted
        return any(busy) or self._pipeline.queues.is_looking_up or self._pipeline.recorder.has_deliveries

    def _has_work(self, buffer: Buffer, last: int) -> bool:
        """One retry of a message is waited for. Further ones would go on for ever."""
        if not buffer.has_scanned(last):
            return True
        batches = [*buffer.in_flight.values(), *(line[0] for line in buffer.waiting.values())]
        return any(
            not batch.is_retry or self._first_retries.setdefault(seq, batch) is batch
            for batch in batches
            if (seq := batch.rows[0][reading.SEQ]) <= last
        )
