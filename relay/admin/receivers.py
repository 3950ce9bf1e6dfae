"""Mending an inbox: setting a record aside, and forgetting ids."""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta

from relay.errors import RelayError
from relay.store import mending, operating
from relay.store.mending import RecordPlace
from relay.store.queries import Caller

_WAIT_FOR_THE_INBOX = 15
_LOOK_GAP = 0.1


def skip(caller: Caller, record: RecordPlace) -> bool:
    """False if no inbox was at that record in time. The request is then withdrawn, so it cannot meet another."""
    receivers = operating.status(caller)["receivers"]
    if not any(each["group"] == record.group and record.topic in each["topics"] for each in receivers):
        raise RelayError(f"no inbox of the group {record.group!r} is running on the topic {record.topic!r}")
    mending.ask_to_skip(caller, record)
    deadline = time.monotonic() + _WAIT_FOR_THE_INBOX
    try:
        while time.monotonic() < deadline and mending.is_skip_waiting(caller, record):
            time.sleep(_LOOK_GAP)
    finally:
        is_withdrawn = mending.is_skip_waiting(caller, record, withdraws=True)
    return not is_withdrawn


def forget(
    caller: Caller, scope: str, id: str | None, since: datetime | None, until: datetime | None, dry_run: bool
) -> Iterator[int]:
    """Yields how many ids each step has forgotten, or would. Those that are seen meanwhile stay."""
    until = until or operating.ago(caller, timedelta(0))
    total = 0
    for count in mending.forget_ids(caller, scope, id, since, until, dry_run):
        total += count
        yield count
    if total and not dry_run:
        mending.reopen_versions(caller, scope)
        if id is None:  # a record that was moved to a retry queue, and fails again, is moved again
            sum(mending.forget_ids(caller, f"{scope}/moved", None, since, until, dry_run))
