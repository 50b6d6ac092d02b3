"""A service in this process, and a client that skips the checks of the real one."""

import contextlib
import itertools
import os
import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gradwire.errors import AuthenticationError, DeadlineError, PeerError, ProtocolError, UsageError
from gradwire.job import Role, Settings
from gradwire.kv import optimizer, protocol
from gradwire.kv.client import connections
from gradwire.kv.client.client import Client
from gradwire.kv.client.connections import RemoteLink
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import KeySpec
from gradwire.kv.protocol import DENSE, PACKED, ROWS, Mode
from gradwire.kv.server.service import ShardService
from gradwire.kv.server.shard import Shard
from gradwire.kv.server.workers import MustWait, StoreWorkers
from gradwire.membership import Member
from gradwire.wire import connect, frames

SGD = UpdateSchedule(optimizer("sgd")).rule()
SPEC = KeySpec.of("w", (4, 2), "float32")
VALUE = np.arange(8, dtype=np.float32)


class Bench:
    def __init__(self, **options):
        self.member = Member(Settings(**options))
        self.service = ShardService(self.member)
        self._stores = itertools.count()

    def client(self):
        store = 0, next(self._stores)
        client = Client(
            lambda use: [RemoteLink(self.member, Role.WORKER, 0, store, Mode(), is_main=use == "main")],
            0,
            Mode(),
        )
        client.init([SPEC], [VALUE])
        return client

    @contextlib.contextmanager
    def side_connection(self):
        """Whatever is sent on it, the store must afterwards work and hold its value."""
        client = self.client()
        with contextlib.closing(client):
            with contextlib.closing(client.open_side_links()[0]) as link:
                yield link._connection
            assert_untouched(client)


def assert_untouched(client):
    client.pull({"w": (out := np.empty(8, np.float32))})
    assert out.tolist() == VALUE.tolist()


@pytest.fixture(scope="module")
def bench():
    bench = Bench()
    yield bench
    bench.service.close()


def test_a_peer_without_the_secret_or_of_another_generation_is_refused(bench):
    with pytest.raises(AuthenticationError):
        connect(bench.service.endpoint, b"another job's secret")
    with pytest.raises(ProtocolError, match="generation"):
        connect(bench.service.endpoint, bench.member.settings.secret, generation=7)


@pytest.mark.parametrize(
    ("items", "inputs", "rule", "error", "message"),
    [
        ([("w", DENSE), ("x", DENSE)], [VALUE + 1] * 2, None, UsageError, "'x' is unknown"),
        ([("w", DENSE), ("w", DENSE)], [VALUE + 1, VALUE[:6]], SGD, ProtocolError, "size 6"),
        ([("w", ROWS)], [np.array([0, 4]), VALUE[:4]], SGD, UsageError, "id 4 is out of range for key 'w'"),
        ([("w", ROWS)], [np.array([-1]), VALUE[:2]], SGD, UsageError, "id -1 is out of range"),
        ([("w", PACKED)], [np.ones(1, np.uint8)], SGD, ProtocolError, "size 1"),
        ([("w", DENSE)], [], SGD, ProtocolError, "number of payloads"),
        ([("w", DENSE)], [VALUE], ["np", *SGD[1:]], ProtocolError, "no optimizer kernel 'np'"),
    ],
)
def test_the_shard_checks_a_whole_push_before_it_applies_any(bench, items, inputs, rule, error, message):
    with contextlib.closing(bench.client()) as client:
        with pytest.raises(error, match=message):
            client.ask(0, "push", [(*item, 1) for item in items], 0.5, 1, rule, 0, inputs=inputs)
        assert_untouched(client)


def test_a_repeated_push_or_init_is_refused_and_a_late_error_is_not_lost(bench):
    with contextlib.closing(bench.client()) as client:
        client.push({"w": VALUE}, None)
        client.links[0].send("push", ([("w", DENSE, 1)], 0, 1, SGD, 0), [VALUE], [], False)
        with pytest.raises(ProtocolError, match="push 1 of worker 0 came twice"):
            client.settle()
        with pytest.raises(UsageError, match="already initialised"):
            client.ask(0, "init", [(SPEC, 0)], inputs=[VALUE + 1])
        assert_untouched(client)


HUGE = protocol.LIMITS.payload_bytes + 1


@pytest.mark.parametrize(
    "head",
    [
        frames.PREFIX.pack(2**32 - 1, 0, 0),
        frames.encode_head(["push", [], [HUGE], [], None, True], [HUGE]),
        frames.encode_head(["push", [], [HUGE - 1], [], None, True], [8]),
        frames.encode_head(["pull", [["w"]], [], [HUGE], None, True]),
        frames.encode_head(["pull", [["w"]], [], [HUGE, -HUGE], None, True]),
        frames.encode_head(["pull", [["w"]], [], [32], 2**40, True]),
    ],
    ids=["header", "payload", "other sizes", "reply", "negative", "offset"],
)
def test_an_oversized_frame_ends_its_connection_before_any_allocation(bench, head):
    with bench.side_connection() as connection:
        tracemalloc.start()
        try:
            os.write(connection.fileno(), head)
            with pytest.raises(PeerError):
                connection.receive(30)
            assert tracemalloc.get_traced_memory()[1] < 10 << 20
        finally:
            tracemalloc.stop()


ATOMS = (
    st.none()
    | st.booleans()
    | st.integers(-2, 40)
    | st.just(2**62)
    | st.floats()
    | st.sampled_from(["w", "x"])
)
NESTS = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=3), max_leaves=8)
SIZES = st.lists(st.sampled_from([0, 1, 8, 16, 32]), max_size=2)
OPERATIONS = st.sampled_from(
    [
        "init",
        "stage",
        "pull",
        "pull_rows",
        "push_small",
        "pull_small",
        "read_states",
        "write_states",
        "_rounds_of",
        None,
    ]
)


def exchange(connection, data):
    """A frame ends in a reply or a closed connection, or is incomplete. It must never hang the service."""
    os.write(connection.fileno(), data)
    with contextlib.suppress(PeerError, DeadlineError):
        connection.receive(0.02)


@settings(max_examples=150)
@given(OPERATIONS, st.lists(NESTS, max_size=2), SIZES, SIZES, st.none() | ATOMS)
@example("pull_rows", [[["w", None]], 0], [8], [8], None)
def test_fuzzed_requests_leave_the_store_intact(bench, operation, arguments, inputs, outputs, offset):
    sizes = inputs if offset is None else []
    with bench.side_connection() as connection:
        head = frames.encode_head([operation, arguments, inputs, outputs, offset, True], sizes)
        exchange(connection, head + b"\x7f" * sum(sizes))


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), min_size=1, max_size=4))
def test_fuzzed_bytes_leave_the_store_intact(bench, edits):
    data = bytearray(
        frames.encode_head(["pull_rows", [[["w", None]], 0], [8], [8], None, True], [8]) + bytes(8)
    )
    for position, byte in edits:
        data[position % len(data)] = byte
    with bench.side_connection() as connection:
        exchange(connection, data)


@pytest.mark.parametrize("warning_s", [0, 0.01])
def test_a_stalled_wait_warns_if_asked_and_then_ends_naming_the_absent(caplog, warning_s):
    workers = StoreWorkers(3, Settings(stall_warning_s=warning_s, stall_timeout_s=0.3))
    request, resumed = partial(workers.wait, 0, lambda: [1, 2], "push key 'w'", "w"), threading.Event()
    with pytest.raises(MustWait) as postponed:
        request()
    postponed.value.waiter.on_end(resumed.set)
    while not resumed.wait(0.05):
        postponed.value.waiter.check()
    with pytest.raises(DeadlineError, match="for workers 1, 2 to push key 'w'"):
        request()
    assert ("for workers 1, 2 to push" in caplog.text) == bool(warning_s)


@pytest.mark.parametrize(("warning_s", "warns"), [(0, False), (0.01, True)])
def test_a_worker_warns_of_a_silent_shard_unless_the_stall_warning_is_zero(
    caplog, monkeypatch, warning_s, warns
):
    monkeypatch.setattr(connections, "_STALL_MARGIN_S", 0)
    bench, released = Bench(stall_warning_s=warning_s, stall_timeout_s=0.6), threading.Event()
    with contextlib.closing(bench.service), contextlib.closing(bench.client()) as client:
        caplog.clear()
        monkeypatch.setattr(Shard, "barrier", lambda *_: released.wait(30))
        with pytest.raises(DeadlineError, match="the shard on worker 0, which does not answer"):
            client.ask(0, "barrier")
        released.set()
    assert ("has waited" in caplog.text) == warns
