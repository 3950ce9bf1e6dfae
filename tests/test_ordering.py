"""The real transitions of a pipeline, against a model of PostgreSQL and Kafka."""

from dataclasses import dataclass, replace
from uuid import UUID

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from relay.config.model import Config, Delivery
from relay.delivery.buffer import Buffer
from relay.delivery.lanes import ALL_LANES, share
from relay.delivery.late_commits import LateCommits
from relay.delivery.outcomes import Outcomes, cut_into_receipts
from relay.delivery.pacing import Pace
from relay.delivery.queues import Queues
from relay.delivery.rounds import hold_back, take_round
from relay.delivery.scanning import Scanner
from relay.failure import TAKEN_BACK, Cause, Failure
from relay.kafka.topic import Settings, Topic
from relay.store.membership import LANES, Member
from relay.store.reading import Fetched, Page, Reviewed, Snapshot

ME, OTHER = UUID(int=1), UUID(int=2)
CONFIG = Config(database={"url": "host=x"}, kafka={}, routes=[{"queue": name, "topic": "t"} for name in "ab"])
LIMIT = 350  # four records
LANE_OF = {b"0": 0, b"1": 1, b"5": LANES - 1, None: 0}  # the last is the other relay's while it is there
CAUSES = [Cause.rejected, Cause.offline, Cause.missing_topic, TAKEN_BACK.cause]


@dataclass
class Stored:
    queue: str
    key: bytes | None
    xid: int
    follows: set[int]  # the messages of its key that it must not overtake
    failed: bool = False


def row(seq, key):
    return seq, key, b"", b"", None, 1, 0.0, None, 0, None


def parcels_of_a_round(queues, topic, occupied=()):
    taken = take_round(queues, lambda _: topic, {Delivery.at_least_once: occupied}, now=0)
    return list(taken.parcels[Delivery.at_least_once].values())


def landed(parcel, failure):
    return replace(parcel.flight(), failure=failure)


class Database:
    """What relay.fetch() and its neighbours do."""

    def __init__(self):
        self.everything, self.waiting, self.open, self.ended = {}, {}, set(), set()
        self.last_seq, self.next_xid = 0, 2

    def visible(self):
        return {seq: each for seq, each in self.waiting.items() if each.xid in self.ended}

    def mine(self, queue, lanes):
        return {seq: m for seq, m in self.visible().items() if m.queue == queue and lanes >> LANE_OF[m.key] & 1}

    def fetch(self, scan, most):
        horizon = scan.horizon
        xmax, last_xmax = max(self.ended, default=1) + 1, int(horizon.snapshot.split(":")[1])
        bounds = [bound for xid, bound in horizon.open.items() if xid in self.ended]
        late = min([*bounds, *([horizon.young_bound] if xmax > last_xmax else [])], default=None)
        pages, visited = [], 0
        for queue, cursor, lanes, held in scan.positions:
            visited += 1
            messages = self.mine(queue, lanes)
            found = [
                seq
                for seq, m in messages.items()
                if seq > min(cursor, cursor if late is None else late)
                and (seq > cursor or m.xid >= last_xmax or m.xid in horizon.open)
                and m.key not in held
            ][:most]
            if found:
                reached = found[-1] if len(found) == most else self.last_seq
                failed = {seq for seq in found if messages[seq].failed}
                pages.append(Page(queue, [row(seq, messages[seq].key) for seq in found], reached, failed=failed))
            if not (most := most - len(found)):
                break
        text = f"0:{xmax}:{','.join(str(xid) for xid in self.open if xid < xmax)}"
        return Fetched(pages, visited, Snapshot(text, self.last_seq, self.next_xid, late))

    def review(self, review):
        retries = [
            Page(queue, [row(seq, m.key) for seq, m in self.mine(queue, lanes).items() if m.failed])
            for queue, lanes in review.lanes.items()
        ]
        cleared = {seq for _, seq in review.holds if not (seq in self.waiting and self.waiting[seq].failed)}
        return Reviewed(retries, paused=[], in_doubt=set()), cleared


class Relaying(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.db = Database()
        self.queues = Queues(CONFIG, ME, LIMIT)
        self.scanner = Scanner(self.queues)
        self.topic = Topic(leaders=(0, 0))
        self.trip, self.flights, self.gathered, self.recorded = None, [], Outcomes(), []
        self.published, self.removed = set(), set()
        self.queues.look_up_topics(lambda _: self.topic)
        self.change_members(alone=True)
        self.fetch(1)

    @rule(
        queue=st.sampled_from("aab"),
        keys=st.lists(st.sampled_from(list(LANE_OF)), min_size=1, max_size=5),
        which=st.integers(0, 2),
        commit=st.booleans(),
    )
    def insert(self, queue, keys, which, commit):
        db = self.db
        xid = [*sorted(db.open), db.next_xid][min(which, len(db.open))]
        db.open.add(xid)
        db.next_xid = max(db.next_xid, xid + 1)
        for key in keys:
            same = {seq: m for seq, m in db.everything.items() if key and (m.queue, m.key) == (queue, key)}
            db.last_seq += 1
            stored = Stored(queue, key, xid, {seq for seq, m in same.items() if m.xid in db.ended | {xid}})
            db.everything[db.last_seq] = db.waiting[db.last_seq] = stored
        if commit:
            self.end(sorted(db.open).index(xid))

    @precondition(lambda self: self.db.open)
    @rule(which=st.integers(0, 2))
    def end(self, which):
        xid = sorted(self.db.open)[which % len(self.db.open)]
        self.db.open.remove(xid)
        self.db.ended.add(xid)

    @precondition(lambda self: self.db.visible())
    @rule(which=st.integers(0, 5))
    def withdraw(self, which):
        seqs = list(self.db.visible())
        self.removed.add(seq := seqs[which % len(seqs)])
        del self.db.waiting[seq]

    @rule(most=st.integers(1, 6))
    def fetch(self, most):
        """Absorbs the trip that is under way, and starts the next."""
        if self.trip:
            claims, review, reviewed, scan, fetched = self.trip
            self.queues.absorb_grants(claims, {claim.queue: claim.wanted for claim in claims})
            if scan:
                self.scanner.absorb_scan(scan, fetched)
            self.scanner.absorb_review(review, *reviewed)
        while self.recorded:
            self.recorded.pop().forget()
        claims, review, scan = self.queues.claims(), self.scanner.plan_review(), self.scanner.plan_scan()
        self.trip = claims, review, self.db.review(review), scan, scan and self.db.fetch(scan, most)
        for claim in claims:  # a lane is given up only when nothing that was sent on it is unrecorded
            sent = [seq for parcel in self.flights for _, batch in parcel.parts for seq, *_ in batch.rows]
            sent += [seq for seqs in self.gathered.delivered.values() for seq in seqs]
            in_use = {LANE_OF[m.key] for m in map(self.db.everything.get, sent) if m.queue == claim.queue}
            assert all((claim.wanted | claim.busy) >> lane & 1 for lane in in_use)

    @rule()
    def send(self):
        occupied = {(parcel.topic, parcel.partition) for parcel in self.flights}
        for parcel in parcels_of_a_round(self.queues, self.topic, occupied):
            assert parcel.bytes <= LIMIT
            assert (parcel.topic, parcel.partition) not in occupied
            self.flights.append(parcel)
            before = set()
            for seq, *_ in (each for _, batch in parcel.parts for each in batch.rows):
                assert seq not in self.published
                assert self.db.everything[seq].follows <= self.published | self.removed | before
                before.add(seq)

    @precondition(lambda self: self.flights)
    @rule(which=st.integers(0, 1), answer=st.sampled_from([None, None, *CAUSES, "slow"]))
    def answer(self, which, answer):
        parcel = self.flights[which % len(self.flights)]
        if answer == "slow":
            hold_back([parcel], self.queues)
            return
        self.flights.remove(parcel)
        if answer is None:
            self.published.update(seq for _, batch in parcel.parts for seq, *_ in batch.rows)
        self.gathered.land(landed(parcel, answer and Failure(answer, "error")), self.queues)

    @rule()
    def record(self):
        outcomes, self.gathered = self.gathered, Outcomes()
        for seq in (seq for each in outcomes.receipts() for first, last in each.runs for seq in range(first, last + 1)):
            assert seq in self.published
            self.db.waiting.pop(seq, None)
        for seq in {seq for failures in outcomes.failed.values() for seq, _ in failures} & self.db.waiting.keys():
            self.db.waiting[seq].failed = True
        self.recorded.append(outcomes)
        # What is recorded of a key is the first of what was published, so a repeat ends on the newest.
        for seq in self.published - self.db.waiting.keys() - self.removed:
            assert self.db.everything[seq].follows.isdisjoint(self.db.waiting)

    @rule(most=st.integers(1, 6), answer=st.sampled_from([None, Cause.rejected, *CAUSES]))
    def whole_round(self, most, answer):
        self.fetch(most)
        self.send()
        if self.flights:
            self.answer(0, answer)

    @rule(alone=st.booleans())
    def change_members(self, alone):
        self.queues.follow_members([Member(id, ("*",), True) for id in ([ME] if alone else [ME, OTHER])])

    @rule(partitions=st.integers(1, 3), most_bytes=st.sampled_from([None, LIMIT]))
    def change_topic(self, partitions, most_bytes):
        self.topic = Topic(leaders=(0,) * partitions, settings=Settings(False, most_bytes))

    @rule(queue=st.sampled_from("ab"))
    def pause_and_resume(self, queue):
        self.queues.open[queue].buffer.drop_waiting()

    def teardown(self):
        """A bad message is found even if every flight is overdue. Once the faults stop, everything is delivered, with
        no sweep to help."""
        self.change_members(alone=True)
        while self.db.open:
            self.end(0)
        bad = max(self.db.waiting.keys() - self.published, default=None)
        for _ in range(40 + 10 * len(self.db.waiting)):
            if bad is None or self.db.waiting[bad].failed:
                break
            self.fetch(5)
            self.send()
            while self.flights:
                self.answer(0, "slow")
                is_bad = any(seq == bad for _, batch in self.flights[0].parts for seq, *_ in batch.rows)
                self.answer(0, Cause.rejected if is_bad else None)
            self.record()
        assert bad is None or self.db.waiting[bad].failed
        for _ in range(20 + 3 * len(self.db.waiting)):
            self.fetch(5)
            self.send()
            while self.flights:
                self.answer(0, None)
            self.record()
        assert self.db.waiting == {}
        assert not any(queue.buffer.in_hand or queue.buffer.holds for queue in self.queues.open.values())


Relaying.TestCase.settings = settings(max_examples=400, stateful_step_count=60)
TestRelaying = Relaying.TestCase


def test_a_database_that_went_back_is_noticed():
    late_commits = LateCommits()
    late_commits.advance(Snapshot("10:10:", last_seq=100, next_xid=10, late_bound=None))
    follows = [late_commits.follows(Snapshot("", *now, None)) for now in ((100, 10), (99, 10), (100, 9))]
    assert follows == [True, False, False]


def take(buffer):
    taken = []
    buffer.take(lambda batch: not taken.append(batch))
    return taken


def test_a_retry_that_stalls_on_another_partition_lifts_no_hold_without_a_rewind():
    buffer = Buffer(lambda key, count: 1, batch_limit=100, overhead=0)
    buffer.follow_topic(2, offline=(), batch_limit=100)
    buffer.admit(Page("q", [row(1, None)], reached=1), last_seq=9)
    [batch] = take(buffer)
    buffer.fail(batch, Failure(Cause.offline, "offline"), flew_alone=True)
    buffer.forget([1])
    buffer.admit(Page("q", [row(2, b"k")], reached=2), last_seq=9)
    buffer.admit_retries([row(1, None)])
    [retry] = take(buffer)
    buffer.hold_back(retry)
    assert (batch.partition, retry.partition, buffer.cursor) == (1, 0, 0)


def test_pages_that_arrive_during_a_flight_leave_as_one_batch():
    buffer = Buffer(lambda key, count: 0, batch_limit=3, overhead=0)
    for seq in range(1, 6):
        buffer.admit(Page("q", [row(seq, b"k")], reached=seq), last_seq=seq)
    assert [[each[0] for each in batch.rows] for batch in buffer.waiting[0]] == [[1, 2, 3], [4, 5]]


@given(st.lists(st.tuples(st.sampled_from([1, 2, 70_000]), st.sampled_from([1, 2, 300, 1000])), min_size=1, max_size=4))
def test_receipts_hold_exactly_the_numbers_given_and_keep_to_their_limits(stretches):
    seqs = [0]
    for step, count in stretches:
        seqs += range(seqs[-1] + step, seqs[-1] + step * (count + 1), step)
    receipts = list(cut_into_receipts(seqs[::-1]))
    assert [seq for runs in receipts for first, last in runs for seq in range(first, last + 1)] == seqs
    assert all(len(runs) <= 256 for runs in receipts)


@given(st.lists(st.tuples(st.sampled_from(["*", "a*", "b"]), st.booleans()), min_size=1, max_size=70))
def test_the_shares_of_a_queue_are_even_and_cover_it_once(kinds):
    members = [Member(UUID(int=n), (glob,), is_able) for n, (glob, is_able) in enumerate(kinds)]
    routing = [member for member in members if member.routes != ("b",)]
    sharing = [member for member in routing if member.is_able] or routing
    shares = {member: share(member.id, members, "a") for member in members}
    assert sum(shares.values()) == (ALL_LANES if routing else 0)
    assert all(abs(shares[member].bit_count() - LANES / len(sharing)) < 1 for member in sharing)
    assert not any(lanes for member, lanes in shares.items() if member not in sharing)


def test_looks_grow_rarer_with_the_queues_and_a_scheduled_message_is_not_kept_waiting():
    pace = Pace(now=0)
    pace.searched(0, queues=40_000, next_due_in=None)
    pace.scanned(0.1, messages=1, saw_sends=True)
    assert [pace.is_search_due(now) for now in (4, 4.1)] == [False, True]
    pace.searched(10, queues=1, next_due_in=0.01)
    pace.reviewed(10, queues=1, holds=0)
    assert round(pace.wait(10, queues=1, is_claiming=False, is_wanted_soon=False).timeout, 6) == 0.01


def test_queues_that_share_a_partition_take_turns():
    queues = Queues(CONFIG, ME, LIMIT)
    for queue, first in zip(queues.open.values(), (1, 101), strict=True):
        queue.buffer.admit(Page(queue.name, [row(seq, b"k") for seq in range(first, first + 8)]), last_seq=200)
        queues.note_rows(queue)
    turns = []
    while parcels := parcels_of_a_round(queues, Topic(leaders=(0,))):
        turns += [queue.name for queue, _ in parcels[0].parts]
        Outcomes().land(landed(parcels[0], None), queues)
    assert turns == ["a", "b", "a", "b"]
