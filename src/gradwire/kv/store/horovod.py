"""The `horovod` store: no shards and no optimizer, only the job's collectives under KVStore's names."""

from collections.abc import Mapping, Sequence

import torch

from gradwire.collectives import api, world
from gradwire.errors import UsageError
from gradwire.job import Settings
from gradwire.kv.placement import Key
from gradwire.kv.store import tensors
from gradwire.kv.store.interface import BaseStore, Keys, StoreCall, Tensor, Values


class HorovodStore(BaseStore):
    """Keys pair the calls of different workers. Values stay on their device."""

    def __init__(self, settings: Settings) -> None:
        super().__init__("horovod", settings, distributed=True)
        self._prefix = f"kv store {world.current().next_serial('kv horovod')}"

    def broadcast(self, key: Keys, value: Values, out: Values, priority: int = 0) -> None:
        with StoreCall(self, "broadcast"):
            values, outs = _checked(key, value, out)
            if world.current().is_newcomer:
                tensors.overwrite_all(outs, {one: group[0].detach() for one, group in values.items()})
                return
            futures = {
                one: api.broadcast_async(group[0].detach(), name=f"{self._prefix} broadcast {one!r}")
                for one, group in values.items()
            }
            tensors.overwrite_all(outs, {one: future.wait() for one, future in futures.items()})

    def pushpull(self, key: Keys, value: Values, out: Values | None = None, priority: int = 0) -> None:
        with StoreCall(self, "pushpull"):
            values, outs = _checked(key, value, value if out is None else out)
            tensors.overwrite_all(outs, self.sum(values))

    def barrier(self) -> None:
        api.barrier(name=f"{self._prefix} barrier")

    def sum(self, values: Mapping[Key, Sequence[Tensor]]) -> dict[Key, Tensor]:
        futures = {}
        for key, (first, *rest) in values.items():
            total = first.detach().clone(memory_format=torch.contiguous_format)
            for tensor in rest:
                total += tensor.detach().to(total.device)
            futures[key] = api.allreduce_async_(total, "sum", name=f"{self._prefix} key {key!r}")
        return {key: future.wait() for key, future in futures.items()}


def _checked(
    key: Keys, value: Values, out: Values
) -> tuple[dict[Key, list[Tensor]], dict[Key, list[Tensor]]]:
    values, outs = tensors.by_key(key, value), tensors.by_key(key, out)
    for one, group in values.items():
        spec = tensors.spec_of(one, group[0])
        for tensor in group:
            tensors.require_value(spec, tensor)
        for tensor in outs[one]:
            tensors.require_shape(spec, tensor)
        if any(tensor.is_sparse for tensor in (*group, *outs[one])):
            raise UsageError(f"key {one!r} is sparse, and a horovod store is dense; use dist_sync")
    return values, outs
