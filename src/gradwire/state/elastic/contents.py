"""What a commit holds of one worker, and putting it back. Nothing here communicates.

Tensors that are equal on all workers, such as the weights under a DistributedOptimizer or DDP over the whole
job, are *common*: any worker can supply them. Nothing is assumed of the rest, which is packed into the
worker's *snapshot*, and kept by another worker too. Both are runs of bytes in host memory. The snapshot
starts with an outline, which says where in the two each tensor is.
"""

import ctypes
import pickle
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.runtime.participant import OBJECT, SLICE
from gradwire.state import copies, dtensors, frozen, parts
from gradwire.state.checkpoint import codec
from gradwire.state.elastic.implicit import ImplicitParts
from gradwire.storage import memory
from gradwire.trace.meter import meter

_LENGTH = struct.Struct("Q")


class _Outline(NamedTuple):
    parts: dict[str, tuple[str, codec.Node, Any]]  # a `Captured`, with its state encoded
    # By part and key: whether the tensor is common, and its place.
    places: dict[tuple[str, str], tuple[bool, copies.Place]]
    # For each that is this worker's slice of a DTensor: the name of its mesh, its placements and its shape.
    layouts: dict[tuple[str, str], tuple[Hashable, Any, tuple[int, ...]]]
    random: dict[str, Any]
    recorded_step: int


class _Encoder(codec.Encoder):
    """A slice returns to the rank that it came from, so it needs no account of which elements it has."""

    def __init__(self, part_name: str) -> None:
        super().__init__(part_name)
        self.layouts: dict[str, dtensors.Layout] = {}

    def _slice(self, tensor: Any, path: codec.KeyPath) -> codec.Node:
        node = self._tensor(tensor.detach().to_local(), path)
        self.layouts[node["key"]] = dtensors.Layout.of(tensor)
        return node


class Contents:
    """The live state, laid out but not yet copied. Without `trusts_common`, all of it is private."""

    def __init__(self, live: parts.Parts, implicit: ImplicitParts, *, trusts_common: bool = True) -> None:
        captured, participants = live.capture(), live.participants | implicit.participants
        common: list[Tensor] = []
        for name, participant in participants.items():
            if (progress := participant.progress()) is not None:
                captured[_progress_name(name)] = parts.Captured(OBJECT, progress)
            common += participant.common_tensors() if trusts_common else ()
        if frozen.is_in_use():
            common = [tensor for tensor in common if not frozen.may_be_skipped(tensor)]
        common_spans = {(each.data_ptr(), each.nbytes) for each in common if each.layout is torch.strided}

        self.common, self._private = copies.Packing(), copies.Packing()
        outline = _Outline({}, {}, {}, _capture_random(), meter.step)
        for name, (kind, state, versions) in captured.items():
            encoder = _Encoder(name)
            outline.parts[name] = (kind, encoder.encode(state, with_layout=kind != parts.MODULE), versions)
            for key, tensor in encoder.tensors.items():
                is_common = (tensor.data_ptr(), tensor.nbytes) in common_spans
                packing = self.common if is_common else self._private
                outline.places[name, key] = is_common, packing.add(tensor)
            for key, (mesh, placements, shape) in encoder.layouts.items():
                outline.layouts[name, key] = implicit.meshes.name_of(mesh, name), placements, shape
        pickled = pickle.dumps(outline, pickle.HIGHEST_PROTOCOL)
        self._header = _LENGTH.pack(len(pickled)) + pickled
        self.snapshot_bytes = _data_offset(len(pickled)) + self._private.nbytes
        self.gpus = self.common.gpus | self._private.gpus
        # Another number of workers then needs the snapshots of all.
        self.is_divided = any(participant.is_divided() for participant in participants.values())
        for packing in (self.common, self._private):
            packing.await_gpus()  # another thread may do the writing

    def write_snapshot(self, snapshot: Tensor) -> None:
        ctypes.memmove(snapshot.data_ptr(), self._header, len(self._header))
        self._private.write(snapshot[self.snapshot_bytes - self._private.nbytes :])


def restore(
    live: parts.Parts,
    implicit: ImplicitParts,
    common: Tensor,
    snapshot: Tensor,
    all_snapshots: Sequence[Tensor],
    *,
    resized: bool,
    keeps_own_random: bool,
) -> None:
    """Takes on the worker that packed `snapshot`. `all_snapshots` are needed to resize a divided commit."""
    own, *everyone = (_Opened(each, common, implicit) for each in (snapshot, *all_snapshots))
    for optimizer in live.named.values():
        if isinstance(optimizer, torch.optim.Optimizer):
            getattr(optimizer, "state", {}).clear()  # or its device would need room for two states
    captured = {name: own.part(name) for name in own.outline.parts}
    for name, part in captured.items():
        if part.kind == SLICE and everyone:
            part.state["pieces"] = [piece for other in everyone for piece in other.part(name).state["pieces"]]
    live.drop_values(but=captured)  # they were added since the commit
    for name in filter(str.isidentifier, captured.keys() - live.named.keys()):
        if captured[name].kind != parts.VALUE:
            raise UsageError(
                f"the last commit has the part {name!r}, which a new worker's State lacks: "
                "add all but plain values to the State before calling the elastic function"
            )
    live.check_fit(captured, "the last commit")
    live.restore(captured, resized=resized)
    for name, participant in (live.participants | implicit.participants).items():
        if (key := _progress_name(name)) in captured:
            participant.load_progress(captured[key].state, [other.part(key).state for other in everyone])
    live.restore_stores(captured, resized=resized)
    meter.step = own.outline.recorded_step
    if not keeps_own_random:  # last, because restoring a part may draw random numbers
        _restore_random(own.outline.random)


class _Opened:
    """The bytes come from the job."""

    def __init__(self, snapshot: Tensor, common: Tensor, implicit: ImplicitParts) -> None:
        (length,) = _LENGTH.unpack(ctypes.string_at(snapshot.data_ptr(), _LENGTH.size))
        self.outline: _Outline = pickle.loads(ctypes.string_at(snapshot.data_ptr() + _LENGTH.size, length))
        self._private, self._common, self._meshes = snapshot[_data_offset(length) :], common, implicit.meshes

    def part(self, name: str) -> parts.Captured:
        """With tensors of its own: a restored part may keep them, and the commit may be needed again."""
        kind, node, versions = self.outline.parts[name]

        def take(key: str) -> Tensor:
            is_common, place = self.outline.places[name, key]
            stored = copies.view(self._common if is_common else self._private, place)
            # What is common in a module is a parameter, and those are loaded by copying.
            return (
                stored
                if is_common and kind == parts.MODULE
                else stored.clone(memory_format=torch.contiguous_format)
            )

        def spread(key: str, local: Any) -> Tensor:
            if (layout := self.outline.layouts.get((name, key))) is None:
                return local
            return dtensors.Layout(self._meshes.named(layout[0]), *layout[1:]).wrap(local)

        return parts.Captured(kind, codec.decode(node, take, spread), versions)


def _data_offset(outline_bytes: int) -> int:
    end = _LENGTH.size + outline_bytes
    return end + -end % memory.ALIGNMENT


def _progress_name(name: str) -> str:
    return f"the progress of {name}"  # no part can be called this


def _capture_random() -> dict[str, Any]:
    """As plain data, which pickles many times faster than it is encoded."""
    state = parts.capture_random().state
    return {key: value.numpy() if isinstance(value, Tensor) else value for key, value in state.items()}


def _restore_random(state: dict[str, Any]) -> None:
    tensors = {key: torch.from_numpy(state[key]) for key in ("torch", "cuda") if state[key] is not None}
    parts.restore_random(parts.Captured(parts.RANDOM, state | tensors))
