"""A model's tables during an export. Triton cannot reach a store, so a copy of each stands in for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire.errors import UsageError
from gradwire.runtime.participant import tables_in_state_dicts


class BagCall(NamedTuple):
    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    include_last_offset: bool


class StandIns:
    """Reads all rows at once, so this worker must have the memory for their weights."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._by_table: dict[Any, nn.Module] = {}
        for path, module in model.named_modules():
            if getattr(module, "renumbers_ids", False):
                raise UsageError(
                    f"{path or 'the model'} is a growing table's to_embedding(), whose rows are numbered "
                    "from 0, so raw ids would get other ids' rows. Export the model with the table itself "
                    "in it. If it translates the ids, build the copy with to_embedding(table.ids())"
                )
            if hasattr(type(module), "__stand_in__"):
                self._by_table[module] = module.__stand_in__().to(device).eval()
        self._bags = [each for each in self._by_table.values() if hasattr(each, "include_last_offset")]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(tables_in_state_dicts("skip"))  # tracing asks for the state dict
            for table, stand_in in self._by_table.items():
                stack.enter_context(table.__replaced_by__(stand_in))
            yield

    def bag_calls(self, run: Callable[[], object]) -> list[BagCall]:
        """What the bags are given during `run`, which is not called if the model has none."""
        calls: list[BagCall] = []

        def note(bag: Any, arguments: tuple[Any, ...]) -> None:
            calls.append(BagCall._make((*arguments, bag.include_last_offset)))

        if self._bags:
            with self.in_place(), ExitStack() as stack:
                for bag in self._bags:
                    stack.enter_context(bag.register_forward_pre_hook(note))
                run()
        return calls
