"""The code that decides what may be sent, against a model of PostgreSQL, Kafka and the pump."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from relay.daemon.floor import Floors
from relay.daemon.ordering import Backlog, Outcomes
from relay.message import Failure


@dataclass
class Stored:
    key: bytes | None
    xid: int
    follows: set[int]  # the messages of its key that it must not overtake
    failed: bool = False


class Relaying(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.backlog = Backlog(lambda key, count: key[0] % count, batch_limit=4, overhead=0)
        self.backlog.partitions = 2
        self.floors = Floors()
        self.rows, self.open, self.ended = {}, set(), set()
        self.last_seq, self.next_xid = 0, 2
        self.published, self.removed = set(), set()
        self.read, self.written = None, []

    def visible(self):
        return {seq: row for seq, row in self.rows.items() if row.xid in self.ended}

    @rule(
        keys=st.lists(st.sampled_from([b"\0", b"\1", b"\2", None]), min_size=1, max_size=5),
        which=st.integers(0, 2),
        commit=st.booleans(),
    )
    def insert(self, keys, which, commit):
        xid = [*sorted(self.open), self.next_xid][min(which, len(self.open))]
        self.open.add(xid)
        self.next_xid = max(self.next_xid, xid + 1)
        for key in keys:
            earlier = {s for s, r in self.rows.items() if key and r.key == key and r.xid in self.ended | {xid}}
            self.last_seq += 1
            self.rows[self.last_seq] = Stored(key, xid, earlier)
        if commit:
            self.end(sorted(self.open).index(xid))

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 2))
    def end(self, which):
        xid = sorted(self.open)[which % len(self.open)]
        self.open.remove(xid)
        self.ended.add(xid)

    @precondition(lambda self: self.visible())
    @rule(which=st.integers(0, 5))
    def withdraw(self, which):
        seqs = list(self.visible())
        self.removed.add(seq := seqs[which % len(seqs)])
        del self.rows[seq]

    @rule(most=st.integers(1, 6))
    def fetch(self, most):
        """Absorbs the read that is under way, and starts the next: what Reader and relay.fetch() do."""
        backlog, floors = self.backlog, self.floors
        if self.read:
            generation, head, late, page, retries, cleared = self.read
            floors.advance(*head)
            backlog.clear(cleared & backlog.holds)
            if generation == backlog.generation:
                backlog.admit(*page, head[1])
            else:
                backlog.look_back(late)
            backlog.admit_retries(retries)
        backlog.forget(self.written)
        self.written = []
        backlog.release()

        xmax, seen_xmax = max(self.ended, default=1) + 1, int(floors.snapshot.split(":")[1])
        ended = [floor for xid, floor in floors.open.items() if xid in self.ended]
        late = min([*ended, floors.beyond if xmax > seen_xmax else self.last_seq])
        visible = self.visible()
        found = [
            seq
            for seq, row in visible.items()
            if seq > min(backlog.cursor, late)
            and (seq > backlog.cursor or row.xid >= seen_xmax or row.xid in floors.open)
            and row.key not in backlog.held_keys
        ][:most]
        as_row = {seq: (seq, row.key, b"", b"", [], 1, 0.0) for seq, row in visible.items()}
        page = (
            [as_row[seq] for seq in found],
            [seq for seq in found if visible[seq].failed],
            found[-1] if len(found) == most else self.last_seq,
        )
        snapshot = f"0:{xmax}:{','.join(str(xid) for xid in self.open if xid < xmax)}"
        self.read = (
            None if backlog.is_stopped else backlog.generation,
            (snapshot, self.last_seq, self.next_xid),
            late,
            page,
            [as_row[seq] for seq, row in visible.items() if row.failed],
            {seq for seq in backlog.holds if seq not in visible or not visible[seq].failed},
        )
        self.stored = {**getattr(self, "stored", {}), **visible}

    @rule()
    def send(self):
        for batch in self.backlog.take(lambda _: True):
            assert batch.bytes <= 4
            before = set()
            for seq, *_ in batch.rows:
                assert self.stored[seq].follows <= self.published | self.removed | before
                before.add(seq)

    @precondition(lambda self: self.backlog.in_flight)
    @rule(which=st.integers(0, 1), answer=st.sampled_from([None, None, "message", "partition", "topic", "slow"]))
    def answer(self, which, answer):
        flights = list(self.backlog.in_flight.values())
        batch = flights[which % len(flights)]
        if answer == "slow":
            self.backlog.stall(batch)
            return
        if answer is None:
            self.published.update(row[0] for row in batch.rows)
        self.backlog.land(batch, answer and Failure(answer, "error"))

    @rule()
    def settle(self):
        outcomes, self.backlog.outcomes = self.backlog.outcomes, Outcomes()
        for seq in outcomes.delivered:
            assert seq in self.published
            self.rows.pop(seq, None)
        for seq, _ in outcomes.failed:
            if seq in self.rows:
                self.rows[seq].failed = True
        self.written += [*outcomes.delivered, *(seq for seq, _ in outcomes.failed)]

    @rule(most=st.integers(1, 6), answer=st.sampled_from([None, "message", "message", "partition", "topic"]))
    def whole_round(self, most, answer):
        self.fetch(most)
        self.send()
        if self.backlog.in_flight:
            self.answer(0, answer)

    @rule()
    def lanes_change(self):
        self.backlog.restart()

    def teardown(self):
        """Once the faults stop, everything is delivered, with no sweep to help."""
        while self.open:
            self.end(0)
        for _ in range(20 + 3 * len(self.rows)):
            self.fetch(5)
            self.send()
            while self.backlog.in_flight:
                self.answer(0, None)
            self.settle()
        assert self.rows == {}
        assert self.backlog.taken == self.backlog.held_keys == set()


Relaying.TestCase.settings = settings(max_examples=400, stateful_step_count=60)
TestRelaying = Relaying.TestCase


def test_floors_notice_a_database_that_went_back():
    floors = Floors()
    floors.advance("10:10:", last_seq=100, next_xid=10)
    assert [floors.follows(*now) for now in ((100, 10), (99, 10), (100, 9))] == [True, False, False]


def test_a_probe_that_stalls_on_another_partition_lifts_no_hold_without_a_rewind():
    backlog = Backlog(lambda key, count: 1, batch_limit=100, overhead=0)
    backlog.partitions = 2
    keyless, keyed = ((seq, key, b"", b"", [], 1, 0.0) for seq, key in ((1, None), (2, b"k")))
    backlog.admit([keyless], [], 1, 9)
    [batch] = backlog.take(lambda _: True)
    backlog.land(batch, Failure("partition", "offline"))
    backlog.forget([1])
    backlog.admit([keyed], [], 2, 9)
    backlog.admit_retries([keyless])
    [probe] = backlog.take(lambda _: True)
    backlog.stall(probe)
    assert (batch.partition, probe.partition, backlog.cursor) == (1, 0, 0)


def test_pages_that_arrive_during_a_flight_leave_as_one_batch():
    backlog = Backlog(lambda key, count: 0, batch_limit=3, overhead=0)
    for seq in range(1, 6):
        backlog.admit([(seq, b"k", b"", b"", [], 1, 0.0)], [], seq, seq)
    assert [[row[0] for row in batch.rows] for batch in backlog.waiting[0]] == [[1, 2, 3], [4, 5]]
