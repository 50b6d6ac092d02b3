"""A Trainer's optimizer when the worker runs it: a private shard whose weights are the parameters' memory."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire.job import Settings
from gradwire.kv.client.client import Client
from gradwire.kv.protocol import Mode
from gradwire.kv.rule import Rule
from gradwire.kv.store import tensors
from gradwire.kv.table import contents


class LocalUpdate:
    """A parameter that a kernel cannot write, being half precision, strided or on a GPU, has a copy here."""

    def __init__(self, params: Mapping[int, Tensor], settings: Settings) -> None:
        self.client = Client.in_process(Mode(), settings)
        self._tables = self.client.local_tables
        self._params = params
        for key, param in params.items():
            spec = tensors.spec_of(key, param)
            self.client.init([spec], [tensors.host_array(param, tensors.stored_dtype(spec))])
            self._bind(key)

    def update(self, keys: list[int], rule: Rule) -> None:
        for key in keys:
            param, table = self._params[key], self._tables[key]
            gradient = param.grad if param.grad is not None else torch.zeros_like(param)
            tensors.require_value(table.placement.spec, gradient)
            is_shared = self._bind(key)
            self.client.push({key: tensors.add_up(table.placement, [gradient], "first")}, rule)
            if is_shared:
                torch.autograd.graph.increment_version(param)
            else:
                tensors.overwrite(param, torch.from_numpy(table.weight).view(param.shape))

    def dump(self) -> dict[str, Any]:
        """Weights are the model's to save, except where ours have more precision."""
        exact = {key for key, param in self._params.items() if param.element_size() >= 4}
        return contents.dump(self._tables, without_weights=exact)

    def fits(self, dumped: dict[str, Any]) -> bool:
        present = [contents.identify(table.placement.spec) for table in self._tables.values()]
        saved = dumped["entries"]
        return len(saved) == len(present) and all(a | b == a for a, b in zip(saved, present, strict=True))

    def restore(self, dumped: dict[str, Any]) -> None:
        contents.restore(self._tables, dumped)

    def _bind(self, key: int) -> bool:
        """Makes the table hold the parameter's present value. Tells whether they share memory."""
        param, table = self._params[key], self._tables[key]
        dtype = tensors.stored_dtype(table.placement.spec)
        if tensors.shares_memory(param, dtype):
            table.weight = tensors.host_array(param, dtype).reshape(table.weight.shape)
            return True
        copy = torch.from_numpy(table.weight).view(param.shape)
        # Only the values tell, since an edit through `.data` leaves the version as it was.
        if not torch.equal(copy.to(param.device, param.dtype), param):
            tensors.overwrite(copy, param)
        return False
