"""An optimizer's state as pieces that do not depend on how it is sharded. Nothing here communicates."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradwire.errors import UsageError
from gradwire.optim.slices import Slices
from gradwire.optim.update import updater_of


class StatePiece(NamedTuple):
    """The state for elements `start:stop`, in row-major order, of the optimizer's parameter number `index`.

    A piece that covers its parameter holds torch's ordinary state. In any other, the tensors that have one
    value per element are flat, and all else, such as the step count, is 0-d or no tensor.
    """

    index: int  # type: ignore[assignment]
    shape: tuple[int, ...]
    start: int
    stop: int
    state: dict[str, Any]


def slices_of(optimizer: Optimizer) -> Slices | None:
    return None if (updater := updater_of(optimizer)) is None else updater.slices


def parameters_by_group(optimizer: Optimizer) -> list[list[Tensor]]:
    """The model's own parameters, even where the optimizer holds their slices."""
    if (slices := slices_of(optimizer)) is None:
        return [group["params"] for group in optimizer.param_groups]
    return [[slice_.parameter for slice_ in group] for group in slices.by_group]


def packed_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """As in `state_dict()["param_groups"]`."""
    packed, first = [], 0
    for group, parameters in zip(optimizer.param_groups, parameters_by_group(optimizer), strict=True):
        packed.append({**group, "params": list(range(first, first + len(parameters)))})
        first += len(parameters)
    return packed


def owned_ranges(optimizer: Optimizer) -> list[list[int]]:
    """[index, start, stop] for each parameter of which this rank updates a part."""
    return [[piece.index, piece.start, piece.stop] for piece in _owned(optimizer)]


def state_pieces(optimizer: Optimizer) -> list[StatePiece]:
    """This rank's state, not copied."""
    return [piece for piece in _owned(optimizer) if piece.state]


def dense_state(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    """The dense tensors that it keeps for these parameters."""
    for parameter in parameters:
        for value in optimizer.state.get(parameter, {}).values():
            if isinstance(value, Tensor) and value.layout is torch.strided:
                yield value


def assemble_state(pieces: Iterable[StatePiece]) -> dict[int, dict[str, Any]]:
    """`state_dict()["state"]`, from all ranks' pieces."""
    return {
        index: _cut(found, found[0].shape, 0, _numel(found[0].shape))
        for index, found in sorted(_by_index(pieces).items())
    }


def load_pieces(
    optimizer: Optimizer, groups: Sequence[Mapping[str, Any]], pieces: Iterable[StatePiece]
) -> None:
    """Like `load_state_dict`, from any pieces that cover this rank's ranges. It may keep their tensors."""
    by_index = _by_index(pieces)
    state = {
        own.index: _cut(by_index[own.index], own.shape, own.start, own.stop)
        for own in _owned(optimizer)
        if own.index in by_index
    }
    saved = {"state": state, "param_groups": list(groups)}
    if (updater := updater_of(optimizer)) is None or updater.slices is None:
        optimizer.load_state_dict(saved)
    else:
        updater.load_slices(saved)
    match_layouts(optimizer)


def pieces_of_whole(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> list[StatePiece]:
    """The state in an ordinary `state_dict()`, as pieces of this optimizer's parameters."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    parameters = [parameter for group in parameters_by_group(optimizer) for parameter in group]
    if len(keys) != len(parameters):
        raise UsageError(f"the saved state has {len(keys)} parameters, and this optimizer {len(parameters)}")
    return [
        StatePiece(index, tuple(parameter.shape), 0, parameter.numel(), state_dict["state"][key])
        for index, (key, parameter) in enumerate(zip(keys, parameters, strict=True))
        if key in state_dict["state"]
    ]


def load_in_place(optimizer: Optimizer, load: Callable[[], object]) -> None:
    """Keeps the groups' dicts, which `load` would replace: a script or a scheduler may hold on to them."""
    groups = optimizer.param_groups
    load()
    for held, loaded in zip(groups, optimizer.param_groups, strict=True):
        if held is not loaded:
            held.clear()
            held.update(loaded)
    optimizer.param_groups = groups


def match_layouts(optimizer: Optimizer) -> None:
    """Fused optimizers walk a parameter and its state in memory order, so both need the same strides."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if _is_dense(parameter) else ():
            if _is_dense(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not is_lazy(value)


def _owned(optimizer: Optimizer) -> list[StatePiece]:
    def piece(index: int, parameter: Tensor, start: int, stop: int, held: Tensor) -> StatePiece:
        return StatePiece(index, tuple(parameter.shape), start, stop, optimizer.state.get(held, {}))

    if (slices := slices_of(optimizer)) is None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return [piece(index, whole, 0, whole.numel(), whole) for index, whole in enumerate(parameters)]
    return [
        piece(index, slice_.parameter, slice_.start, slice_.stop, slice_.tensor)
        for index, slice_ in enumerate(slices.all)
        if slice_.start < slice_.stop
    ]


def _by_index(pieces: Iterable[StatePiece]) -> dict[int, list[StatePiece]]:
    by_index: dict[int, list[StatePiece]] = {}
    for piece in sorted(pieces, key=lambda piece: piece.start):
        by_index.setdefault(piece.index, []).append(piece)
    return by_index


def _numel(shape: Sequence[int]) -> int:
    return torch.Size(shape).numel()


def _cut(pieces: Sequence[StatePiece], shape: tuple[int, ...], start: int, stop: int) -> dict[str, Any]:
    """The state of elements `start:stop`, from one parameter's pieces in order."""
    first = pieces[0]
    if tuple(first.shape) != tuple(shape):
        raise UsageError(
            f"parameter {first.index} has the shape {shape}, but its saved state is for {first.shape}"
        )
    for piece in pieces:
        if (piece.start, piece.stop) == (start, stop):
            return dict(piece.state)
    overlapping = [piece for piece in pieces if piece.start < stop and start < piece.stop]
    if sum(min(piece.stop, stop) - max(piece.start, start) for piece in overlapping) != stop - start:
        raise UsageError(
            f"the saved state of parameter {first.index} does not cover its elements {start}:{stop}"
        )
    state = {}
    for key, value in overlapping[0].state.items():
        if not isinstance(value, Tensor):
            state[key] = value
        elif value.dim() == 0:
            state[key] = value.clone()
        else:
            flat = torch.cat([_elements(piece, key, start, stop) for piece in overlapping])
            state[key] = flat.view(shape) if stop - start == _numel(shape) else flat
    return state


def _elements(piece: StatePiece, key: str, start: int, stop: int) -> Tensor:
    values: Tensor = piece.state[key].to_dense().reshape(-1)
    if len(values) != piece.stop - piece.start:
        raise UsageError(
            f"the state {key!r} of parameter {piece.index} lacks one value per element, so it cannot be "
            'sliced; check that it belongs to this model, or use shard="tensors"'
        )
    return values[max(start - piece.start, 0) : stop - piece.start]
