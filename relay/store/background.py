"""A session with a thread of its own, so that its owner never waits for the database."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from relay.store.session import Session
from relay.telemetry import logs


class Background[T]:
    """Does one job at a time, so the jobs take effect in the order given. Only its thread touches the session."""

    def __init__(self, name: str, session: Session, on_done: Callable[[], None]) -> None:
        self._session = session
        self._on_done = on_done
        self._thread = ThreadPoolExecutor(1, name)
        self._job: Future[T] | None = None

    @property
    def is_free(self) -> bool:
        return self._job is None

    def start(self, job: Callable[[Session], T]) -> None:
        self._job = self._thread.submit(logs.inheriting(job), self._session)
        self._job.add_done_callback(lambda _: self._on_done())

    def finished(self) -> T | None:
        """The job's result, once, after which another may start. Raises what the job raised."""
        if not (self._job and self._job.done()):
            return None
        job, self._job = self._job, None
        return job.result()

    def close(self) -> None:
        self._thread.submit(self._session.close)
        self._thread.shutdown(wait=False)
