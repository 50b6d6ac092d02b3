"""What a commit holds of one worker, and putting it back. Nothing here communicates.

The weights and the unsharded state of a DistributedOptimizer over the whole job are *common*: any worker can
supply them. Nothing is assumed of the rest, which is *private* and travels to other workers in a parcel.
"""

from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire.errors import UsageError
from gradwire.optim import optimizer_state
from gradwire.optim.optimizer import DistributedOptimizer
from gradwire.state import copies
from gradwire.state.checkpoint import codec, manifest, parts
from gradwire.state.elastic import progress
from gradwire.trace.meter import meter

Common = dict[Hashable, Tensor]
Modes = dict[str, tuple[list[bool], list[bool]]]


class _Outline(NamedTuple):
    parts: dict[str, tuple[str, codec.Node, Any]]  # a `Captured`, with its state encoded
    common_keys: dict[tuple[str, str], Hashable]  # for a part's tensors that are not in the parcel
    modes: Modes
    random: dict[str, Any]
    recorded_step: int


class Contents(NamedTuple):
    common: Common  # the live tensors
    parcel: Tensor
    is_divided: bool  # another number of workers needs the parcels of all


def capture(named_parts: Mapping[str, Any], stores: Sequence[parts.Store], buffer: copies.Buffer) -> Contents:
    captured = parts.capture(named_parts)
    for index, store in enumerate(stores):
        captured[manifest.store_name(index)] = parts.Captured(parts.STORE, store.checkpoint.worker_state())
    is_divided = False
    for name, optimizer in _optimizers(named_parts):
        state = progress.capture(optimizer)
        captured[_progress_name(name)] = parts.Captured(parts.OBJECT, state)
        is_divided |= optimizer_state.is_sharded(optimizer) or state["gradients"] is not None

    common = dict(_common_tensors(named_parts))
    key_by_identity = {_identity(tensor): key for key, tensor in common.items()}
    outline = _Outline({}, {}, capture_modes(named_parts), _capture_random(), meter.step)
    private: dict[Hashable, Tensor] = {}
    for name, (kind, state, versions) in captured.items():
        encoder = codec.Encoder(name)
        outline.parts[name] = (kind, encoder.encode(state, with_layout=kind != parts.MODULE), versions)
        for key, tensor in encoder.tensors.items():
            if (common_key := key_by_identity.get(_identity(tensor))) is None:
                private[name, key] = tensor
            else:
                outline.common_keys[name, key] = common_key
    return Contents(common, copies.pack(outline, private, buffer), is_divided)


def restore(
    named_parts: MutableMapping[str, Any],
    common: Common,
    parcel: Tensor,
    all_parcels: Sequence[Tensor],
    *,
    resized: bool,
    keeps_own_random: bool,
) -> None:
    """Takes on the worker that packed `parcel`. `all_parcels` are needed to resize a divided commit."""
    own, everyone = _Opened(parcel, common), [_Opened(other, common) for other in all_parcels]
    outline = own.outline
    captured = {name: own.part(name) for name in outline.parts}
    for name, part in captured.items():
        if part.kind == parts.OPTIMIZER_SLICE and everyone:
            part.state["pieces"] = [piece for other in everyone for piece in other.part(name).state["pieces"]]
    for name in named_parts.keys() - captured.keys():
        if parts.kind_of(named_parts[name]) == parts.VALUE:
            del named_parts[name]  # added since the commit
    for name in filter(str.isidentifier, captured.keys() - named_parts.keys()):
        if captured[name].kind != parts.VALUE:
            raise UsageError(
                f"the last commit has the part {name!r}, which a new worker's State lacks: "
                "add all but plain values to the State before calling the elastic function"
            )
    parts.check_fit(named_parts, captured, "the last commit")
    parts.restore(named_parts, captured)
    restore_modes(named_parts, outline.modes)
    for name, optimizer in _optimizers(named_parts):
        key = _progress_name(name)
        progress.restore(optimizer, captured[key].state, [other.part(key).state for other in everyone])
    for index, store in enumerate(parts.find_stores(named_parts)):
        store.checkpoint.load_worker_state(captured[manifest.store_name(index)].state, resized=resized)
    meter.step = outline.recorded_step
    if not keeps_own_random:  # last, because restoring a part may draw random numbers
        _restore_random(outline.random)


def forget_step(named_parts: Mapping[str, Any]) -> None:
    """Clears what a step that was cut short leaves behind, and no `load_state_dict` touches."""
    for part in named_parts.values():
        if isinstance(part, nn.Module):
            for parameter in part.parameters():
                parameter.grad = None
        elif isinstance(part, torch.optim.Optimizer):
            for group in optimizer_state.parameters_by_group(part):
                for tensor in group:
                    tensor.grad = None
            for lent_by_scaler in ("grad_scale", "found_inf"):
                vars(part).pop(lent_by_scaler, None)
        elif isinstance(part, torch.amp.GradScaler) and part.is_enabled():
            part._per_optimizer_states.clear()


def capture_modes(named_parts: Mapping[str, Any]) -> Modes:
    """Which layers train, and which parameters are frozen: a loss may strike during an evaluation."""
    return {
        name: ([layer.training for layer in part.modules()], [p.requires_grad for p in part.parameters()])
        for name, part in named_parts.items()
        if isinstance(part, nn.Module)
    }


def restore_modes(named_parts: Mapping[str, Any], modes: Modes) -> None:
    for name in modes.keys() & named_parts.keys():
        training, trainable = modes[name]
        for layer, is_training in zip(named_parts[name].modules(), training, strict=True):
            layer.training = is_training
        for parameter, is_trainable in zip(named_parts[name].parameters(), trainable, strict=True):
            parameter.requires_grad_(is_trainable)


class _Opened:
    def __init__(self, parcel: Tensor, common: Common) -> None:
        self.outline: _Outline
        self.outline, self._take_private = copies.unpack(parcel)
        self._common = common

    def part(self, name: str) -> parts.Captured:
        """With tensors of its own: a restored part may keep them, and the commit may be needed again."""

        def take(key: str) -> Tensor:
            common_key = self.outline.common_keys.get((name, key))
            return self._take_private((name, key)) if common_key is None else self._common[common_key].clone()

        kind, node, versions = self.outline.parts[name]
        return parts.Captured(kind, codec.decode(node, take), versions)


def _optimizers(named_parts: Mapping[str, Any]) -> list[tuple[str, DistributedOptimizer]]:
    return [(name, part) for name, part in named_parts.items() if isinstance(part, DistributedOptimizer)]


def _progress_name(name: str) -> str:
    return f"the progress of {name}"  # no part can be called this


def _common_tensors(named_parts: Mapping[str, Any]) -> Iterator[tuple[Hashable, Tensor]]:
    for name, optimizer in _optimizers(named_parts):
        if not optimizer._gradwire.is_whole_job:
            continue
        for index, parameter in enumerate(optimizer._gradwire.parameters()):
            # A sharded optimizer keeps its state under its slices, so none is found here.
            for key, value in {None: parameter, **optimizer.state.get(parameter, {})}.items():
                if isinstance(value, Tensor) and value.layout == torch.strided and value.numel():
                    yield (name, index, key), value


def _identity(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _capture_random() -> dict[str, Any]:
    """As plain data, which pickles many times faster than it is encoded."""
    state = parts.capture_random().state
    return {key: value.numpy() if isinstance(value, Tensor) else value for key, value in state.items()}


def _restore_random(state: dict[str, Any]) -> None:
    tensors = {key: torch.from_numpy(state[key]) for key in ("torch", "cuda") if state[key] is not None}
    parts.restore_random(parts.Captured(parts.RANDOM, state | tensors))
