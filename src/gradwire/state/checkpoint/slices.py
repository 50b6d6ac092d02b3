"""Deals saved slices out to today's workers: which pieces of whose entries one part needs, and joining them.

A sharded `gw.DistributedOptimizer` saves ranges of each parameter's state, and a DTensor saves the slice that
its worker held. Either loads into the other, or into a part that is whole. A worker whose share has not
changed reads no other worker's entry.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradwire.optim import optimizer_state
from gradwire.optim.participant import OPTIMIZER
from gradwire.runtime.participant import SLICE
from gradwire.state import dtensors, parts
from gradwire.state.checkpoint import codec
from gradwire.state.dtensors import Layout, Slice

Entry = dict[str, Any]  # of one part, in one worker's record
Take = Callable[[Entry, str], Tensor]


class SavedPart:
    """`entries` are what this worker must read of a part: `own`, then what it lacks of `everyones()`."""

    def __init__(
        self, live: parts.Parts, name: str, own: Entry, everyones: Callable[[], Sequence[Entry]]
    ) -> None:
        slices = codec.slice_nodes(own["state"])
        self._layouts = live.layouts(name) if slices or live.first_with_dtensors else {}
        self._had_dtensors = bool(slices)
        self._is_optimizer = own["kind"] in (OPTIMIZER, SLICE)
        if own["kind"] == SLICE:
            participant = live.participants.get(name)
            self.entries = _ranges(own, everyones, participant.owned_ranges() if participant else None)
        else:
            self.entries = [own, *self._lacking_slices(slices, everyones)]

    def decode(self, take: Take) -> parts.Captured:
        own, *others = self.entries
        if own["kind"] == SLICE:
            return self._decode_ranges(take)
        lacking: dict[str, list[Slice]] = defaultdict(list)
        for entry in others:
            for node in entry["state"]:
                lacking[node["key"]].append(_decoded(entry, node, take))

        def place(key: str, saved: Tensor | Slice) -> Tensor:
            return self._placed(key, saved, lacking.pop(key, []))

        state, versions = (_decoded(own, own[field], take, place) for field in ("state", "versions"))
        return parts.Captured(own["kind"], state, versions)

    def _decode_ranges(self, take: Take) -> parts.Captured:
        state, *others = (_decoded(entry, entry["state"], take) for entry in self.entries)
        state["pieces"] += [piece for other in others for piece in other["pieces"]]
        if not self._layouts:
            return parts.Captured(SLICE, state)
        whole = optimizer_state.assemble_state(optimizer_state.StatePiece(**each) for each in state["pieces"])
        for index, values in whole.items():
            for key, value in values.items():
                if isinstance(value, Tensor):
                    values[key] = self._placed(codec.key_of(("state", index, key)), value, [])
        return parts.Captured(OPTIMIZER, {"state": whole, "param_groups": state["param_groups"]})

    def _lacking_slices(
        self, own: dict[str, codec.Node], everyones: Callable[[], Sequence[Entry]]
    ) -> list[Entry]:
        wanted = {}
        for key, node in own.items():
            layout = self._layout(key, node["whole"], was_slice=True)
            if (spans := layout.spans() if layout else dtensors.whole_spans(node["whole"])) != node["spans"]:
                wanted[key] = spans
        taken = {key: [own[key]["spans"]] for key in wanted}  # replicas have equal spans, and one is enough
        entries = []
        for entry in everyones() if wanted else ():
            nodes = []
            for key, node in codec.slice_nodes(entry["state"]).items():
                # On another mesh, such as another stage of a pipeline, the key may name another tensor.
                is_new = (
                    key in wanted and node["mesh"] == own[key]["mesh"] and node["spans"] not in taken[key]
                )
                if is_new and dtensors.overlap(node["spans"], wanted[key]):
                    taken[key].append(node["spans"])
                    nodes.append(node)
            entries.append(entry | {"state": nodes, "versions": None})
        return entries

    def _layout(self, key: str, shape: Sequence[int], *, was_slice: bool) -> Layout | None:
        """How a saved tensor is to be spread today. None means that it is to be whole, and plain."""
        if not self._is_optimizer:
            layout = self._layouts.get(key)
            return layout if layout and layout.shape == tuple(shape) else None
        # An optimizer that has not stepped has no state to go by, so its parameters decide.
        layout = self._layouts.get(".".join(key.split(".")[:2]))
        # What was plain beside DTensors stays plain, and so does a count of steps.
        if layout is None or (not was_slice and (self._had_dtensors or not shape)):
            return None
        return layout if layout.shape == tuple(shape) else layout.replicated(shape)

    def _placed(self, key: str, saved: Tensor | Slice, others: list[Slice]) -> Tensor:
        layout = self._layout(key, saved.shape, was_slice=isinstance(saved, Slice))
        whole = dtensors.whole_spans(saved.shape)
        if isinstance(saved, Tensor):
            if layout is None:
                return saved
            saved = Slice(tuple(saved.shape), whole, saved)
        local = dtensors.cut([saved, *others], layout.spans() if layout else whole)
        return layout.wrap(local) if layout else local


def _decoded(entry: Entry, node: codec.Node, take: Take, place: codec.Place | None = None) -> Any:
    return codec.decode(node, lambda key: take(entry, key), place)


def _ranges(
    own: Entry, everyones: Callable[[], Sequence[Entry]], ranges: list[list[int]] | None
) -> list[Entry]:
    """The saved slices of an optimizer, cut down to the pieces that overlap `ranges`. None means all."""
    if ranges == own["state"]["ranges"]:
        return [own]
    spans = defaultdict(list)
    for index, start, stop in ranges or ():
        spans[index].append([start, stop])

    def is_needed(piece: dict[str, Any]) -> bool:
        return ranges is None or dtensors.overlap(
            [spans[piece["index"]]], [[[piece["start"], piece["stop"]]]]
        )

    entries: list[Entry] = []
    for entry in everyones():
        groups = [] if entries else entry["state"]["param_groups"]
        pieces = list(filter(is_needed, entry["state"]["pieces"]))
        entries.append(entry | {"state": {"param_groups": groups, "pieces": pieces}})
    return entries
