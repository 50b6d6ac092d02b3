"""What a commit holds of one worker, and putting it back. Nothing here communicates.

Tensors that are equal on all workers, such as the weights of a DistributedOptimizer over the whole job, are
*common*: any worker can supply them. Nothing is assumed of the rest, which is packed into the worker's
*snapshot*, and kept by another worker too.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.runtime.participant import SLICE
from gradwire.state import copies, frozen, parts
from gradwire.state.checkpoint import codec
from gradwire.trace.meter import meter

Common = dict[Hashable, Tensor]


class _Outline(NamedTuple):
    parts: dict[str, tuple[str, codec.Node, Any]]  # a `Captured`, with its state encoded
    common_keys: dict[tuple[str, str], Hashable]  # for a part's tensors that are not in the snapshot
    random: dict[str, Any]
    recorded_step: int


class Contents(NamedTuple):
    common: Common  # the live tensors
    snapshot: Tensor
    is_divided: bool  # another number of workers needs the snapshots of all


def capture(live: parts.Parts, buffer: copies.Buffer) -> Contents:
    captured = live.capture()
    common: Common = {}
    for name, participant in live.participants.items():
        if (progress := participant.progress()) is not None:
            captured[_progress_name(name)] = parts.Captured(parts.OBJECT, progress)
        common.update(((name, key), tensor) for key, tensor in participant.common_tensors())
    if frozen.is_in_use():
        common = {key: tensor for key, tensor in common.items() if not frozen.may_be_skipped(tensor)}

    key_by_identity = {copies.identity(tensor): key for key, tensor in common.items()}
    outline = _Outline({}, {}, _capture_random(), meter.step)
    private: dict[Hashable, Tensor] = {}
    for name, (kind, state, versions) in captured.items():
        encoder = codec.Encoder(name)
        outline.parts[name] = (kind, encoder.encode(state, with_layout=kind != parts.MODULE), versions)
        if encoder.sliced:
            raise dtensor_refusal(name)
        for key, tensor in encoder.tensors.items():
            if (common_key := key_by_identity.get(copies.identity(tensor))) is None:
                private[name, key] = tensor
            else:
                outline.common_keys[name, key] = common_key
    is_divided = any(participant.is_divided() for participant in live.participants.values())
    return Contents(common, copies.pack(outline, private, buffer), is_divided)


def dtensor_refusal(name: str) -> UsageError:
    return UsageError(
        f"gw.elastic cannot commit the part {name!r}, which holds DTensors: their device mesh would not "
        "outlive a lost worker. Train outside an elastic function, with state.load() at the start and "
        "state.save() now and then, and let `gradwire run --max-restarts R` start the whole script again"
    )


def restore(
    live: parts.Parts,
    common: Common,
    snapshot: Tensor,
    all_snapshots: Sequence[Tensor],
    *,
    resized: bool,
    keeps_own_random: bool,
) -> None:
    """Takes on the worker that packed `snapshot`. `all_snapshots` are needed to resize a divided commit."""
    own, everyone = _Opened(snapshot, common), [_Opened(other, common) for other in all_snapshots]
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
    for name, participant in live.participants.items():
        if (key := _progress_name(name)) in captured:
            participant.load_progress(captured[key].state, [other.part(key).state for other in everyone])
    live.restore_stores(captured, resized=resized)
    meter.step = own.outline.recorded_step
    if not keeps_own_random:  # last, because restoring a part may draw random numbers
        _restore_random(own.outline.random)


class _Opened:
    def __init__(self, snapshot: Tensor, common: Common) -> None:
        self.outline: _Outline
        self.outline, self._take_private = copies.unpack(snapshot)
        self._common = common

    def part(self, name: str) -> parts.Captured:
        """With tensors of its own: a restored part may keep them, and the commit may be needed again."""

        def take(key: str) -> Tensor:
            common_key = self.outline.common_keys.get((name, key))
            return self._take_private((name, key)) if common_key is None else self._common[common_key].clone()

        kind, node, versions = self.outline.parts[name]
        return parts.Captured(kind, codec.decode(node, take), versions)


def _progress_name(name: str) -> str:
    return f"the progress of {name}"  # no part can be called this


def _capture_random() -> dict[str, Any]:
    """As plain data, which pickles many times faster than it is encoded."""
    state = parts.capture_random().state
    return {key: value.numpy() if isinstance(value, Tensor) else value for key, value in state.items()}


def _restore_random(state: dict[str, Any]) -> None:
    tensors = {key: torch.from_numpy(state[key]) for key in ("torch", "cuda") if state[key] is not None}
    parts.restore_random(parts.Captured(parts.RANDOM, state | tensors))
