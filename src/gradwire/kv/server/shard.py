"""One shard of one store. The same class runs in a one-process store, inside a worker, and in a server.

A request is checked in full before it changes anything.

A `Shard` serves one generation of the job. Its successor inherits the tables and their journal, but no queue,
so half-finished rounds vanish. It serves nothing until it has returned to a commit or loaded a checkpoint.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradwire.errors import Error, MismatchError, ProtocolError, UsageError
from gradwire.job import Settings
from gradwire.kv import protocol
from gradwire.kv.placement import Key, KeyPlacement, KeySpec
from gradwire.kv.protocol import Mode, Request, typed
from gradwire.kv.rule import Rule
from gradwire.kv.server.replicas.replicator import Replicator
from gradwire.kv.server.rounds import KeyRounds
from gradwire.kv.server.rows import RowRequests
from gradwire.kv.server.workers import MustWait, StoreWorkers
from gradwire.kv.table.factory import new_table
from gradwire.kv.table.files import ShardFiles
from gradwire.kv.table.table import Table, Term
from gradwire.kv.table.undo import Journal

_OPERATIONS = (
    {"init", "match", "join", "set_rule", "barrier"}
    | {"stage", "push", "settle", "pull", "pull_rows", "changed_ids", "push_small", "pull_small"}
    | {"commit", "roll_back", "declare", "load"}
)
_OPERATIONS_WHILE_BLANK = {"roll_back", "declare", "set_rule", "barrier", "verify", "check_room", "load"}
_INIT = "init"  # a topic to wait for. The others are a key's rounds, and a worker, for its next push
_Rules = Sequence[Rule | None]  # one for each item of a push


class Shard:
    """Thread-safe. An operation that needs other workers raises `MustWait`, and is repeated later."""

    def __init__(
        self,
        index: int,
        shard_count: int,
        workers: int,
        mode: Mode,
        settings: Settings,
        replicator: Replicator | None = None,
    ) -> None:
        self.index = index
        self.shard_count = shard_count
        self.mode = mode
        self.workers = StoreWorkers(workers, settings)
        self.tables: dict[Key, Table] = {}
        self._lock = self.workers.lock
        self._files = ShardFiles(self.tables, self._lock, index, shard_count)
        self._rounds: dict[Key, KeyRounds] = {}
        self._rows = RowRequests(self._lock, self._rounds_of)
        self._sequences = [0] * workers  # of each worker's last push
        self.shared_rule: Rule | None = None
        self.journal = Journal(self.tables, undoes=mode.synchronous)
        self._committers: set[int] = set()
        # Asynchronous pushes are never undone, so replays must be told apart: the last by key and sender.
        self.applied: dict[tuple[Key, int], int] = {}
        self._outlives_workers = settings.elastic and not mode.synchronous
        self.replicator = replicator
        self._is_blank = False
        self._restored_specs: list[KeySpec] | None = None

    @property
    def has_commit(self) -> bool:
        return not self.journal.is_empty

    def succeed(self, previous: "Shard | None") -> None:
        """For a store of an earlier generation. `previous` is its shard here, which nobody uses any more."""
        self._is_blank = True
        if previous and (previous.index, previous.shard_count) == (self.index, self.shard_count):
            self.tables, self.journal = previous.tables, previous.journal
            self.applied, self.shared_rule = previous.applied, previous.shared_rule
            self._files = ShardFiles(self.tables, self._lock, self.index, self.shard_count)
            if self.replicator and previous.replicator:
                self.replicator.marks = previous.replicator.marks

    def handle(self, operation: str, request: Request, arguments: Sequence[Any]) -> Any:
        if self._is_blank and operation not in _OPERATIONS_WHILE_BLANK:
            raise Error(f"shard {self.index} has lost its contents; load a checkpoint with gw.State")
        if operation in _OPERATIONS:
            return getattr(self, operation)(request, *arguments)
        if operation in RowRequests.OPERATIONS:
            return getattr(self._rows, operation)(request, *arguments)
        if operation in ShardFiles.OPERATIONS:
            return getattr(self._files, operation)(*arguments)
        raise ProtocolError(f"a shard has no operation {operation!r}")

    def init(self, request: Request, items: Sequence[tuple[Any, int]]) -> None:
        """Rank 0 makes keys and fills them. An item is a spec and the first slot of its input."""
        made: dict[Key, KeyRounds] = {}
        writes = []
        for (fields, first), raw in zip(items, request.inputs, strict=True):
            spec = KeySpec.parse(fields)
            rounds = made.get(spec.key) or self._rounds.get(spec.key)
            if rounds is None:
                rounds = made[spec.key] = KeyRounds(self._new_table(spec), self.workers)
            elif not (first and rounds.unfilled):
                raise UsageError(f"key {spec.key!r} is already initialised; init each key once")
            if raw.nbytes:
                rows = typed(raw, rounds.table.weight.dtype, -1, rounds.table.placement.width)
                writes.append((rounds, rounds.table.weight[first : first + len(rows)], rows))
            elif not rounds.table.weight.size:
                rounds.unfilled = 0
        for _, destination, rows in writes:
            np.copyto(destination, rows)
        with self._lock:
            for rounds, _, rows in writes:
                rounds.unfilled -= len(rows)
            self._rounds.update(made)
            self.tables.update({key: rounds.table for key, rounds in made.items()})
            self.workers.wake(_INIT)

    def match(self, request: Request, specs: Sequence[Any]) -> None:
        """The other ranks' side of an init: waits for rank 0's, and compares."""
        for spec in map(KeySpec.parse, specs):

            def missing(key: Key = spec.key) -> list[int]:
                return [] if key in self._rounds and not self._rounds[key].unfilled else [0]

            with self._lock:
                self.workers.wait(request.worker, missing, f"init key {spec.key!r}", _INIT)
            first = self.tables[spec.key].placement.spec
            if _without_seed(first) != _without_seed(spec):
                raise MismatchError(
                    f"key {spec.key!r} is {first.describe()} on worker 0 but {spec.describe()} here; "
                    "init it alike on all workers"
                )

    def join(self, request: Request, keys: Sequence[Key]) -> None:
        """Ends a worker's init. Asynchronous pushes wait for this, so that all start from rank 0's value."""
        with self._lock:
            for key in keys:
                (rounds := self._rounds_of(key)).unjoined.discard(request.worker)
                if not any(map(self.workers.is_running, rounds.unjoined)):
                    self.workers.wake(rounds)

    def set_rule(self, request: Request, rule: Any) -> None:
        """For the asynchronous pushes of workers that set no optimizer themselves."""
        self.shared_rule = Rule.parse(rule)

    def stage(self, request: Request, items: Sequence[Any], threshold: float) -> None:
        """Keeps values for a later push to name. Staging a key again replaces its value."""
        with self._lock:
            for rounds, term in list(self._read_terms(request, items, threshold, [None] * len(items))):
                rounds.staged[request.worker] = term

    def push(
        self, request: Request, items: Sequence[Any], threshold: float, sequence: int, rule: Any, sender: int
    ) -> None:
        """An item is a key, a form and the sender's number for this push of that key.

        `threshold` is that of the packed ones. `sequence` counts this worker's frames in this generation.
        `rule` is that of all keys, or a map with one for each.
        """
        worker = request.worker
        if isinstance(rule, dict):
            rules = [Rule.parse(rule[key]) for key, _, _ in items]
        else:
            rules = [Rule.parse(rule)] * len(items)
        with self._lock:
            if sequence <= self._sequences[worker]:
                raise _out_of_order(worker, sequence)
            pushed = sequence
            try:
                if self.mode.synchronous:
                    self._push_into_rounds(request, items, threshold, rules)
                else:
                    self._push_alone(
                        request, items, threshold, [own or self.shared_rule for own in rules], sender
                    )
            except MustWait:
                pushed = self._sequences[worker]
                raise
            finally:
                self._sequences[worker] = pushed
                self.workers.wake(worker)

    def push_small(self, request: Request, key: Key, value: bytes, sequence: int, rule: Any) -> None:
        """A synchronous `push` of one dense value."""
        worker, rule = request.worker, rule and Rule.parse(rule)
        with self._lock:
            rounds = self._rounds_of(key)
            if sequence <= self._sequences[worker]:
                raise _out_of_order(worker, sequence)
            self._sequences[worker] = sequence
            self.workers.wake(worker)
            weight = rounds.table.weight
            if rounds.is_full(worker) or len(value) != weight.nbytes:
                raise ProtocolError(f"worker {worker} is too many rounds ahead, or sent the wrong size")
            rounds.table.check(rule)
            rounds.add_to_round(worker, Term(np.ndarray(weight.shape, weight.dtype, bytearray(value))), rule)

    def pull_small(self, request: Request, key: Key) -> bytes:
        """A synchronous `pull` of one value."""
        with self._lock:
            table = self._settled(request.worker, key)
            if not table.placement.is_small:
                raise ProtocolError(f"key {key!r} is too large for a reply's header")
            return table.weight.tobytes()

    def settle(self, request: Request, keys: Sequence[Key]) -> None:
        """Returns once this worker's pushes of `keys` are applied."""
        with self._lock:
            for key in keys:
                self._rounds_of(key).await_round(request.worker)

    def pull(self, request: Request, keys: Sequence[Key]) -> None:
        for position, (key, raw) in enumerate(zip(keys, request.outputs, strict=True)):
            with self._reading(request.worker, key) as table:
                out = typed(raw, table.weight.dtype, *table.weight.shape)
                if not (self.mode.synchronous and request.share and request.share(position, table)):
                    np.copyto(out, table.weight)

    def pull_rows(self, request: Request, items: Sequence[tuple[Key, int | None]], after: int) -> Any:
        """`after` is the worker's last push, which a prefetch on a second connection can overtake.

        Worker 0 gets each growing table's key, rows, admissions and evictions, for the run's records.
        """
        worker, counts = request.worker, []
        if self._sequences[worker] < after:
            with self._lock:
                self.workers.wait(
                    worker, lambda: [worker] * (self._sequences[worker] < after), "end a push", worker
                )
        for (key, state_arrays), raw_ids, raw in zip(items, request.inputs, request.outputs, strict=True):
            with self._reading(worker, key) as table:
                ids = typed(raw_ids, np.int64, -1)
                out = typed(raw, table.weight.dtype, len(ids), table.placement.width)
                table.read_rows(ids, out, state_arrays)
                if worker == 0 and table.placement.spec.max_bytes:
                    counts.append((key, table.count, table.tally.admitted, table.tally.evicted))
        return counts

    def changed_ids(self, request: Request, key: Key, mark: int | None) -> tuple[int, bytes | None]:
        """Waits as `pull` does. Gives a new mark, and the ids changed since `mark`, or None for all."""
        with self._reading(request.worker, key):
            pass
        with self._lock:
            table = self.tables[key]
            changes = table.changed_since(mark)
            if changes is None or len(changes.slots) > min(table.count // 2, protocol.MAX_LISTED_IDS):
                return table.mark(), None
            return table.mark(), table.ids_at(changes.slots).tobytes()

    def barrier(self, request: Request) -> None:
        def level_clocks() -> None:  # or a worker with fewer steps per epoch would hold back the next one
            for rounds in self._rounds.values():
                rounds.clocks = [max(rounds.clocks)] * len(rounds.clocks)

        with self._lock:
            self.workers.barrier(request.worker, level_clocks)

    def commit(self, request: Request, number: int) -> None:
        """The last worker to call this makes the mark. The others must not go on until it has."""
        with self._lock:
            for rounds in list(self._rounds.values()):
                rounds.await_round(request.worker)
            self._committers.add(request.worker)
            if len(self._committers) == self.workers.count:
                self._committers.clear()
                self.journal.mark(number)
                if self.replicator:
                    self.replicator.commit(number, self.tables, self.applied)

    def roll_back(self, request: Request, number: int | None) -> list[KeySpec] | None:
        """Every worker calls it. Gives the keys as of that commit, or None if it is not to be had."""
        with self._lock:
            if self._is_blank and self._return_to(number):
                self.applied = {
                    (key, sender): last for (key, sender), last in self.applied.items() if key in self.tables
                }
                self._open_rounds()
                self._restored_specs = [table.placement.spec for table in self.tables.values()]
                self._is_blank = False
            return self._restored_specs

    def declare(self, request: Request, specs: Sequence[Any]) -> None:
        """Some shard of the store is lost, so all make room for these keys and await a checkpoint."""
        with self._lock:
            self._is_blank = True
            self.journal.forget()
            for spec in map(KeySpec.parse, specs):
                if spec.key not in self.tables:
                    self.tables[spec.key] = self._new_table(spec)
            self._open_rounds()

    def load(self, request: Request, files: Sequence[Any], renames: Mapping[Key, Key]) -> None:
        with self._lock:
            self._is_blank = True  # and stays so if a file fails halfway
            self.journal.forget()
            self.applied.clear()
        self._files.load(files, renames)
        self._is_blank = False

    def _return_to(self, number: int | None) -> bool:
        if self.replicator:
            return self.replicator.return_to(number, self.tables, self.applied, self.journal)
        return self.journal.return_to(number)

    def _new_table(self, spec: KeySpec) -> Table:
        placement = KeyPlacement(spec, self.shard_count)
        return new_table(placement, placement.shards.index(self.index))

    def _open_rounds(self) -> None:
        for key, table in self.tables.items():
            table.set_rounds(0)
            self._rounds[key] = KeyRounds(table, self.workers, is_new=False)

    def _require_workers(self) -> None:
        if not self._outlives_workers:
            self.workers.require_no_casualty()

    def _rounds_of(self, key: Key) -> KeyRounds:
        rounds = self._rounds.get(key)
        if rounds is None or rounds.unfilled:
            raise UsageError(f"key {key!r} is unknown; init it first")
        return rounds

    def _read_terms(
        self, request: Request, items: Sequence[Any], threshold: float, rules: _Rules
    ) -> Iterator[tuple[KeyRounds, Term | None]]:
        if len(request.inputs) != sum(protocol.INPUT_COUNTS[form] for _, form, _ in items):
            raise ProtocolError("a push has the wrong number of payloads")
        inputs = iter(request.inputs)
        for (key, form, _), rule in zip(items, rules, strict=True):
            rounds = self._rounds_of(key)
            yield rounds, rounds.read_term(request.worker, form, inputs, threshold, rule)

    def _admit(
        self, request: Request, items: Sequence[Any], threshold: float, rules: _Rules
    ) -> list[tuple[KeyRounds, Term | None]]:
        for (key, form, _), rule in zip(items, rules, strict=True):
            if form != protocol.NOTHING:
                self._rounds_of(key).table.check(rule)
        return list(self._read_terms(request, items, threshold, rules))

    def _push_into_rounds(
        self, request: Request, items: Sequence[Any], threshold: float, rules: _Rules
    ) -> None:
        admitted = self._admit(request, items, threshold, rules)
        if any(rounds.is_full(request.worker) for rounds, _ in admitted):
            raise ProtocolError(f"worker {request.worker} is too many rounds ahead")
        for (rounds, term), rule in zip(admitted, rules, strict=True):
            rounds.add_to_round(request.worker, term, rule)

    def _push_alone(
        self, request: Request, items: Sequence[Any], threshold: float, rules: _Rules, sender: int
    ) -> None:
        worker = request.worker
        for (key, _, _), rule in zip(items, rules, strict=True):
            rounds = self._rounds_of(key)
            if rule is None:
                raise UsageError(f"dist_async has no optimizer to apply to key {key!r}; call set_optimizer")
            if rounds.unjoined:
                rounds.await_joins(worker)
            if self.mode.staleness is not None:
                self._await_slowest(worker, rounds, rounds.clocks[worker] + 1 - max(self.mode.staleness, 1))
        self._require_workers()
        admitted = self._admit(request, items, threshold, rules)
        for (key, _, number), (rounds, term), rule in zip(items, admitted, rules, strict=True):
            rounds.clocks[worker] += 1
            self.workers.wake(rounds)
            if term is not None and number > self.applied.get((key, sender), 0):
                rounds.table.apply([term], rule)
                self.applied[key, sender] = number

    def _await_slowest(self, worker: int, rounds: KeyRounds, step: int) -> None:
        """A worker that has finished, or waits at the barrier, holds nobody back."""

        def behind() -> list[int]:
            self._require_workers()
            return [r for r, clock in enumerate(rounds.clocks) if clock < step and self.workers.is_running(r)]

        self.workers.wait(worker, behind, f"catch up on key {rounds.table.key!r}", rounds)

    def _settled(self, worker: int, key: Key) -> Table:
        rounds = self._rounds_of(key)
        rounds.await_round(worker)
        return rounds.table

    @contextmanager
    def _reading(self, worker: int, key: Key) -> Iterator[Table]:
        """A synchronous table of fixed size is stable until this worker pushes, so all read it at once."""
        with self._lock:
            rounds = self._rounds_of(key)
            if self.mode.synchronous:
                rounds.await_round(worker)
            else:
                self._require_workers()
                if self.mode.staleness is not None:
                    self._await_slowest(worker, rounds, rounds.clocks[worker] - self.mode.staleness)
            if not self.mode.synchronous or rounds.table.placement.spec.max_bytes:
                yield rounds.table
                return
        yield rounds.table


def _out_of_order(worker: int, sequence: int) -> ProtocolError:
    return ProtocolError(f"push {sequence} of worker {worker} came twice or out of order")


def _without_seed(spec: KeySpec) -> KeySpec:
    """Like any initial value, rank 0's seed wins."""
    return spec._replace(normal=spec.normal and (0, spec.normal[1]))
