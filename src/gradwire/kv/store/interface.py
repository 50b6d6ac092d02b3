"""What every store offers. Names and argument order are MXNet's."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from gradwire.collectives import world
from gradwire.errors import Error, UsageError
from gradwire.job import Settings
from gradwire.kv.optimizers import Optimizer
from gradwire.kv.placement import Key
from gradwire.runtime.participant import Participant
from gradwire.runtime.spare import spare

Tensor = torch.Tensor
Keys = Key | Sequence[Key]
# A tensor, or one for each device. With a list of keys, a list of those.
Values = Tensor | Sequence[Tensor | Sequence[Tensor]]
Updater = Callable[[Key, Tensor, Tensor], object]
Path = str | os.PathLike[str]


class KVStore:
    """Made by `gw.kv.create`. Thread-safe.

    When a call returns, its inputs may be reused and its outputs may be read. A call that raises
    `gw.UsageError` has changed nothing. `priority` is accepted and unused: calls are sent as they are made.
    """

    _name: str
    _settings: Settings
    _distributed: bool

    @property
    def type(self) -> str:
        return self._name

    @property
    def rank(self) -> int:
        spare.await_place("a store's rank")
        return self._settings.rank if self._distributed else 0

    @property
    def local_rank(self) -> int:
        spare.await_place("a store's local rank")
        return self._settings.local_rank if self._distributed else 0

    @property
    def num_workers(self) -> int:
        return self._settings.workers if self._distributed else 1

    def is_capable(self, capability: str) -> bool:
        """Whether the store can run optimizers, which is the only capability there is."""
        if not isinstance(capability, str) or capability.lower() != "optimizer":
            raise UsageError(f"kv: there is no capability {capability!r}; ask for 'optimizer'")
        return self._name != "horovod"

    def init(self, key: Keys, value: Values) -> None:
        """Stores a copy of rank 0's value. Every worker calls it, once for each key, in any order."""
        self._unsupported("init")

    def push(self, key: Keys, value: Values, priority: int = 0) -> None:
        """Sums over devices and, if synchronous, over workers, without waiting for those.

        The sum is the gradient of one update or, with no optimizer, the new value.
        """
        self._unsupported("push")

    def pull(
        self, key: Keys, out: Values | None = None, priority: int = 0, ignore_sparse: bool = True
    ) -> Any:
        """Waits for the round of this worker's last push. Fills `out`, or else returns new tensors."""
        self._unsupported("pull")

    def pushpull(self, key: Keys, value: Values, out: Values | None = None, priority: int = 0) -> None:
        """A push, then a pull into `out` or else into `value`."""
        self._unsupported("pushpull")

    def broadcast(self, key: Keys, value: Values, out: Values, priority: int = 0) -> None:
        """An init, then a pull: every worker's `out` gets rank 0's value."""
        self._unsupported("broadcast")

    def row_sparse_pull(
        self, key: Keys, out: Values | None = None, priority: int = 0, row_ids: Any = None
    ) -> Any:
        """Returns each distinct row of `row_ids` once, in a coalesced sparse tensor: `out`, if given."""
        self._unsupported("row_sparse_pull")

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Later changes to the optimizer's options take effect. Setting one again discards the state."""
        self._unsupported("set_optimizer")

    def set_updater(self, updater: Updater) -> None:
        """Makes each push call `updater(key, summed_value, stored)`, which changes `stored` in place."""
        self._unsupported("set_updater")

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """With `{"type": "2bit", "threshold": T}`, dense pushes carry T, -T or 0 for each element."""
        self._unsupported("set_gradient_compression")

    def save_optimizer_states(self, fname: Path, dump_optimizer: bool = False) -> None:
        """Gathers state and step counts into one file, and with `dump_optimizer` the options too."""
        self._unsupported("save_optimizer_states")

    def load_optimizer_states(self, fname: Path) -> None:
        """Every worker calls it, after `init` and `set_optimizer`."""
        self._unsupported("load_optimizer_states")

    def barrier(self) -> None:
        """Waits for all workers, and for all that they pushed before."""
        self._unsupported("barrier")

    def __repr__(self) -> str:
        return f"gw.kv.create({self._name!r})"

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a KVStore cannot be pickled or copied; save it with gw.State, "
            "and export an Embedding with to_embedding()"
        )

    # MXNet's spellings.

    def _barrier(self) -> None:
        self.barrier()

    def _set_updater(self, updater: Updater) -> None:
        self.set_updater(updater)

    def _unsupported(self, operation: str) -> NoReturn:
        raise UsageError(f"kv: a {self._name} store has no {operation}; use dist_sync")


class BaseStore(KVStore):
    """Every store is one of these. `KVStore` is what scripts may use of it, and the rest is gradwire's."""

    def __init__(self, name: str, settings: Settings, *, distributed: bool) -> None:
        self._name, self._settings, self._distributed = name, settings, distributed
        self.lock = threading.RLock()
        self.pid = os.getpid()
        spare.on_place(self.refresh_settings)

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def is_distributed(self) -> bool:
        return self._distributed

    def refresh_settings(self) -> None:
        self._settings = world.current().settings

    def __participants__(self) -> list[Participant]:
        return [StoreParticipant(self)]


@dataclass(frozen=True)
class StoreParticipant(Participant):
    """Two are equal if their store is the same, so that a store with several owners is saved once."""

    store: BaseStore

    def enter_generation(self) -> None:
        self.store.refresh_settings()


class StoreCall:
    """Lets one thread at a time into a store, and names the worker and the operation in its errors."""

    def __init__(self, store: BaseStore, operation: str) -> None:
        self._store = store
        self._operation = operation

    def __enter__(self) -> None:
        if self._store.pid != os.getpid():
            raise UsageError(
                f"kv {self._operation}: a forked child, such as a loader, cannot use its parent's store"
            )
        self._store.lock.acquire()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._store.lock.release()
        if isinstance(error, Error):
            error.args = (f"{self._store.settings.label}: kv {self._operation}: {error}",)


@contextlib.contextmanager
def calling_all(stores: Sequence[BaseStore], operation: str) -> Iterator[None]:
    """A `StoreCall` on several stores. Every thread takes their locks in the same order."""
    locks = {id(store.lock): store for store in stores}
    first, *others = (locks[identity] for identity in sorted(locks))
    with StoreCall(first, operation), contextlib.ExitStack() as stack:
        for store in others:
            stack.enter_context(store.lock)
        yield
