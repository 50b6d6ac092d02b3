"""A worker's side of a store, on NumPy arrays: divides each call among the shards."""

import os
import secrets
import threading
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np

from gradwire.errors import Error, UsageError
from gradwire.job import Settings
from gradwire.kv import protocol
from gradwire.kv.client.batching import Exchange, KeyRequest, KeyRequests, exchange, exchange_all, round_trip
from gradwire.kv.client.connections import LocalLink, NoLink, ShardLink, fill
from gradwire.kv.client.values import Codes, Rows, Value, divide, divide_rows, first_values
from gradwire.kv.kernels import counter
from gradwire.kv.placement import Key, KeyPlacement, KeySpec
from gradwire.kv.protocol import Mode
from gradwire.kv.rule import Rule
from gradwire.kv.server.shard import Shard
from gradwire.kv.table.table import Table
from gradwire.runtime.context import context
from gradwire.runtime.threads import SerialExecutor
from gradwire.trace.meter import meter
from gradwire.trace.records import TableCounts

_SPIN_S = 1e-3


class RowQuery(NamedTuple):
    key: Key
    ids: np.ndarray
    # A growing table adds missing rows, with room for this many state arrays. With None it only reads.
    state_arrays: int | None = None


# One for all the keys of a push, or one for each.
Rules = Rule | dict[Key, Rule | None] | None
# Makes a pull of rows: its requests, and the arrays that they will fill.
RowPuller = Callable[[Sequence[RowQuery]], tuple[Exchange, list[np.ndarray]]]
# Each has links of its own, since it has a thread of its own.
Purpose = Literal["main", "prefetch", "save"]
# Gives a new link to every shard.
LinkMaker = Callable[[Purpose], list[ShardLink]]


class Client:
    """Trusts its caller to have checked shapes and ids. Not thread-safe, but for `open_side_links`."""

    def __init__(self, open_links: LinkMaker, rank: int, mode: Mode) -> None:
        self.mode = mode
        self.placements: dict[Key, KeyPlacement] = {}
        # Changes whenever this worker changes a key, which makes the rows that it prefetched stale.
        self.versions: dict[Key, int] = {}
        # Names this worker to the shards. Unlike a rank, it can be handed to a replacement and never changes.
        self.sender = secrets.randbits(63)
        self.attach(open_links, rank)

    @classmethod
    def in_process(cls, mode: Mode, settings: Settings) -> "Client":
        shard = Shard(0, 1, 1, mode, settings)
        return cls(lambda _: [LocalLink(shard)], 0, mode)

    @property
    def is_detached(self) -> bool:
        """If so, setting up acts on this worker alone, and all else is refused."""
        return isinstance(self.links[0], NoLink)

    def attach(self, open_links: LinkMaker, rank: int) -> None:
        """Starts afresh with the shards of one generation. Follow all but the first with `roll_back`."""
        self.links = open_links("main")
        self.local_shard = self.links[0].shard if isinstance(self.links[0], LocalLink) else None
        self.pushes: Counter[Key] = Counter()
        self._open_links = open_links
        self._rank = rank
        self._sequences = [0] * len(self.links)
        self._unsettled: dict[Key, int] = {}
        self._counts: defaultdict[Key, dict[int, list[int]]] = defaultdict(
            dict
        )  # of growing tables, by shard
        self._prefetcher: SerialExecutor | None = None
        self._prefetch_links: list[ShardLink] = []

    def detach(self, reason: str) -> None:
        """Leaves the generation, but not the store."""
        self.close(regrouping=True)
        count = len(self.links)
        self.attach(lambda _: [NoLink(reason)] * count, self._rank)

    def close(self, *, regrouping: bool = False) -> None:
        for link in (*self.links, *self._prefetch_links):
            link.close(regrouping=regrouping)

    def commit(self, number: int) -> None:
        self.ask_all("commit", number)
        self._unsettled.clear()

    def roll_back(self, number: int | None) -> bool:
        """Takes the shards back to a commit. If any cannot go, all await a checkpoint, and this is False."""
        answers = self.ask_all("roll_back", number)
        is_held = None not in answers
        specs = [own.spec for own in self.placements.values()]
        if is_held:
            held = {spec.key: spec for answer in answers for spec in map(KeySpec.parse, answer)}
            specs = [held.pop(spec.key) for spec in specs if spec.key in held] + list(held.values())
        self.placements = {spec.key: KeyPlacement(spec, len(self.links)) for spec in specs}
        self.versions = {key: self.versions.get(key, 0) + 1 for key in self.placements}
        for shard in () if is_held else range(len(self.links)):
            self.ask(shard, "declare", [own.spec for own in self.placements.values() if shard in own.shards])
        return is_held

    def open_side_links(self) -> list[ShardLink]:
        """For another thread, whose waits must not hold up training. The caller closes them."""
        return self._open_links("save")

    def placement(self, key: Key) -> KeyPlacement:
        if key not in self.placements:
            raise UsageError(f"key {key!r} is unknown; init it first")
        return self.placements[key]

    @property
    def local_tables(self) -> dict[Key, Table]:
        """Empty unless the store's only shard is in this process."""
        return self.local_shard.tables if self.local_shard else {}

    def init(self, specs: Sequence[KeySpec], values: Sequence[np.ndarray | None]) -> None:
        """Rank 0 sends its values and the others wait for them. Follow it with `join`."""
        made: dict[Key, KeyPlacement] = {}
        for spec in specs:
            if spec.key in self.placements or spec.key in made:
                raise UsageError(f"key {spec.key!r} is already initialised; init each key once")
            made[spec.key] = KeyPlacement(spec, len(self.links))
        if not self.is_detached:
            self._init_on_shards(list(made.values()), values)
        self.placements.update(made)
        self.versions.update(dict.fromkeys(made, 0))

    def _init_on_shards(
        self, placements: Sequence[KeyPlacement], values: Sequence[np.ndarray | None]
    ) -> None:
        requests: KeyRequests = defaultdict(list)
        for placement, value in zip(placements, values, strict=True):
            for part, shard in enumerate(placement.shards):
                if self._rank == 0:
                    chunks = first_values(placement, part, value)
                    requests[shard] += [
                        KeyRequest((placement.spec, first), (rows,)) for first, rows in chunks
                    ]
                else:
                    requests[shard].append(KeyRequest(placement.spec))
        if self._rank:
            # Rank 0 may see a key as smaller, and keep it on its home shard alone. So ask that one first.
            homes: KeyRequests = defaultdict(list)
            for placement in placements:
                homes[placement.home].append(KeyRequest(placement.spec))
            exchange(self.links, "match", homes)
        exchange(self.links, "match" if self._rank else "init", requests)

    def join(self, keys: Iterable[Key]) -> None:
        if not (self.mode.synchronous or self.is_detached):
            exchange(self.links, "join", self._by_shard((key, key) for key in keys), reply=False)

    def stage(self, values: Mapping[Key, Value]) -> None:
        requests, threshold = self._divide(values)
        exchange(self.links, "stage", requests, lambda _: (threshold,), reply=False)

    def push(self, values: Mapping[Key, Value], rule: Rules) -> None:
        """Returns once the values are sent. Every shard of a key hears of the push, so all count alike."""
        push_all([(self, values, rule)])

    def prepare_push(self, values: Mapping[Key, Value], rule: Rules) -> Exchange:
        if overdue := [key for key in values if self._unsettled.get(key, 0) >= protocol.MAX_UNSETTLED_PUSHES]:
            self.settle(overdue)
        requests, threshold = self._divide(values)

        def arguments(shard: int) -> tuple[Any, ...]:
            self._sequences[shard] += 1
            return threshold, self._sequences[shard], rule, self.sender

        # Only the shard knows if the caller is too far ahead, or if another worker set an optimizer.
        reply = not self.mode.synchronous and (rule is None or self.mode.staleness is not None)
        return Exchange(self.links, "push", requests, arguments, reply)

    def count_push(self, key: Key) -> None:
        self._unsettled[key] = self._unsettled.get(key, 0) + 1
        self.pushes[key] += 1
        self.versions[key] += 1

    def push_small(self, key: Key, value: np.ndarray, rule: Rule | None) -> None:
        """`push` for one small key of a synchronous store. It skips the dividing and the batching."""
        if self._unsettled.get(key, 0) >= protocol.MAX_UNSETTLED_PUSHES:
            self.settle([key])
        shard = self.placements[key].home
        self._sequences[shard] += 1
        self.links[shard].send(
            "push_small", (key, value.tobytes(), self._sequences[shard], rule), (), (), False
        )
        meter.moved_bytes += value.nbytes
        self.count_push(key)

    def pull_small(self, key: Key, out: np.ndarray) -> None:
        link = self.links[self.placements[key].home]
        if link.shares_weights:
            self.pull({key: out})
        else:
            link.send("pull_small", (key,), (), (), True)
            out.data.cast("B")[:] = link.receive()
            meter.moved_bytes += out.nbytes
            self._unsettled.pop(key, None)

    def settle(self, keys: Sequence[Key] | None = None) -> None:
        keys = list(self._unsettled) if keys is None else keys
        exchange(self.links, "settle", self._by_shard((key, key) for key in keys))
        self.mark_settled(keys)

    def pull(self, outs: Mapping[Key, np.ndarray]) -> None:
        started = time.monotonic()
        is_read = self._read_in_place(outs, started + _SPIN_S)
        meter.waited(started)
        if is_read:
            self.mark_settled(outs)
            return
        requests: KeyRequests = defaultdict(list)
        for key, out in outs.items():
            placement = self.placements[key]
            for part, shard in enumerate(placement.shards):
                requests[shard].append(KeyRequest(key, (), (placement.select(out, part),)))
        exchange(self.links, "pull", requests)
        self.mark_settled(outs)

    def pull_rows(self, queries: Sequence[RowQuery]) -> list[np.ndarray]:
        return pull_rows([(self, query) for query in queries])

    def prepare_pull(self, queries: Sequence[RowQuery]) -> tuple[Exchange, list[np.ndarray]]:
        """A `RowPuller`. Follow the pull with `mark_settled`."""
        return self._prepare_pull(queries, self.links, self._sequences)

    def prefetcher(self) -> tuple[SerialExecutor, RowPuller]:
        """The thread for prefetches, and a puller for it alone. Its rows reflect all pushes up to now."""
        # Taken now, so that a late fetch cannot reach into the next generation.
        sequences, links, open_links = list(self._sequences), self._prefetch_links, self._open_links

        def prepare(queries: Sequence[RowQuery]) -> tuple[Exchange, list[np.ndarray]]:
            if not links:
                links.extend(open_links("prefetch"))
            return self._prepare_pull(queries, links, sequences)

        self._prefetcher = self._prefetcher or context.part(_PrefetchThread).get()
        return self._prefetcher, prepare

    def reset_states(self, items: Iterable[tuple[Key, str | None, int]]) -> None:
        """Gives each key zeroed state for a kernel, and a count of updates."""
        exchange(self.links, "reset_states", self._by_shard((item[0], item) for item in items))

    def ask_all(self, operation: str, *arguments: Any, links: Sequence[ShardLink] = ()) -> list[Any]:
        """All shards work at once. Their results come back in order."""
        return round_trip([(link, (operation, arguments, (), (), True)) for link in links or self.links])

    def ask(self, shard: int, operation: str, *arguments: Any, inputs: Any = (), outputs: Any = ()) -> Any:
        return round_trip([(self.links[shard], (operation, arguments, inputs, outputs, True))])[0]

    def _read_in_place(self, outs: Mapping[Key, np.ndarray], deadline: float) -> bool:
        """A small pull on the shards' host needs no request, if its round completes within moments."""
        for key, out in outs.items():
            placement = self.placements[key]
            link = self.links[placement.shards[0]]
            # Only a reply gives back the shared memory that a push took.
            if placement.parts > 1 or key not in link.views or link.awaits_memory:
                return False
            rounds, weights = link.views[key]
            while not counter.has_reached(rounds, self.pushes[key]):
                if time.monotonic() > deadline:
                    return False
                os.sched_yield()
            fill(out, weights)
            meter.moved_bytes += out.nbytes
        return True

    def mark_settled(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._unsettled.pop(key, None)

    def _by_shard(self, items: Iterable[tuple[Key, Any]]) -> KeyRequests:
        requests: KeyRequests = defaultdict(list)
        for key, item in items:
            for shard in self.placements[key].shards:
                requests[shard].append(KeyRequest(item))
        return requests

    def _prepare_pull(
        self, queries: Sequence[RowQuery], links: Sequence[ShardLink], sequences: Sequence[int]
    ) -> tuple[Exchange, list[np.ndarray]]:
        requests: KeyRequests = defaultdict(list)
        results = []
        for key, ids, state_arrays in queries:
            placement = self.placements[key]
            results.append(np.empty((len(ids), placement.width), placement.dtype))
            shares = divide_rows(placement, Rows(ids, results[-1]))
            for shard, (own_ids, rows) in zip(placement.shards, shares, strict=True):
                requests[shard].append(KeyRequest((key, state_arrays), (own_ids,), (rows,)))
        pull = Exchange(
            links, "pull_rows", requests, lambda shard: (sequences[shard],), True, self._note_counts
        )
        return pull, results

    def _note_counts(self, shard: int, counts: Sequence[Any]) -> None:
        for key, *own in counts:
            by_shard, placement = self._counts[key], self.placements.get(key)
            by_shard[shard] = own
            if placement and len(by_shard) == placement.parts:
                rows, *events = map(sum, zip(*by_shard.values(), strict=True))
                admitted, evicted = events if placement.spec.is_bounded else (None, None)
                meter.tables[id(self), key] = TableCounts(str(key), rows, admitted, evicted)

    def _divide(self, values: Mapping[Key, Value]) -> tuple[KeyRequests, float]:
        """Also gives the threshold of the compressed values."""
        requests: KeyRequests = defaultdict(list)
        threshold = 0.0
        for key, value in values.items():
            placement = self.placements[key]
            form, shares = divide(placement, value)
            for shard, inputs in zip(placement.shards, shares, strict=True):
                requests[shard].append(KeyRequest((key, form, self.pushes[key] + 1), inputs))
            if isinstance(value, Codes):
                threshold = value.threshold
        return requests, threshold


def push_all(pushes: Sequence[tuple[Client, Mapping[Key, Value], Rules]]) -> None:
    """`Client.push`, on several stores at once."""
    exchanges = [client.prepare_push(values, rule) for client, values, rule in pushes]
    try:
        exchange_all(exchanges)
    except Error:
        for client, values, _ in pushes:
            if not client.mode.synchronous:  # some shard may have applied it, so its numbers are used up
                client.pushes.update(values.keys())
        raise
    for client, values, _ in pushes:
        for key in values:
            client.count_push(key)


def pull_rows(queries: Sequence[tuple[Client, RowQuery]]) -> list[np.ndarray]:
    """The rows of each query, from any number of stores at once."""
    rows = _pull_rows(queries, {client: client.prepare_pull for client, _ in queries})
    for client, query in queries:
        client.mark_settled([query.key])
    return rows


def prefetch_rows(queries: Sequence[tuple[Client, Callable[[], RowQuery]]]) -> Future[list[np.ndarray]]:
    """`pull_rows` on another thread, which also makes the queries.

    Before waiting for the result, try to cancel it: the thread may be held up by another store.
    """
    pullers: dict[Client, RowPuller] = {}
    for client in dict.fromkeys(client for client, _ in queries):
        thread, pullers[client] = client.prefetcher()
    return thread.submit(lambda: _pull_rows([(client, make()) for client, make in queries], pullers))


def _pull_rows(
    queries: Sequence[tuple[Client, RowQuery]], pullers: Mapping[Client, RowPuller]
) -> list[np.ndarray]:
    by_client: defaultdict[Client, list[RowQuery]] = defaultdict(list)
    for client, query in queries:
        by_client[client].append(query)
    pulls = {client: pullers[client](own) for client, own in by_client.items()}
    exchange_all([requests for requests, _ in pulls.values()])
    rows = {client: iter(results) for client, (_, results) in pulls.items()}
    return [next(rows[client]) for client, _ in queries]


class _PrefetchThread:
    """One for the process, which lasts as long as a client has it."""

    def __init__(self) -> None:
        self._executor: Callable[[], SerialExecutor | None] = lambda: None
        self._lock = threading.Lock()

    def get(self) -> SerialExecutor:
        with self._lock:
            executor = self._executor() or SerialExecutor("kv-prefetch")
            self._executor = weakref.ref(executor)
            return executor
