"""`gw.export.triton`: convert, compare with the eager model, then publish."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gradwire import membership
from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.export import repository as versions
from gradwire.export import signature
from gradwire.export.batches import Batches
from gradwire.export.config import Config
from gradwire.export.errors import ExportError
from gradwire.export.formats import FORMATS, Format, Tensors
from gradwire.export.precision import full_precision
from gradwire.export.tables import StandIns
from gradwire.job import Settings
from gradwire.state.parts import unwrapped
from gradwire.storage.urls import Url, locate

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_TRACED_ROWS = 2  # torch.export takes an axis of length 1 for a constant
_MAX_COMPARED_ROWS = 64


def triton(
    model: torch.nn.Module,
    example: Any,
    repository: Url,
    name: str,
    *,
    format: str = "onnx",
    max_batch_size: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    tolerance: float | None = None,
    client: Any = None,
) -> int | None:
    """Add `model`, in eval mode, as the next version of `name` in a Triton repository, and return its number.

    `example` is a batch: a tensor, a tuple of arguments, or a dict of them by name, nested as the model
    takes them. `format` is "onnx" or "torchscript". Tables are copied in, and take raw ids.

    Nothing is published unless the converted model gives the eager model's results, within `tolerance`, and
    fits the `config.pbtxt` that is there. Only rank 0 exports. Other ranks return None at once, so it makes
    no difference whether they call.
    """
    if format not in FORMATS:
        raise UsageError(f"format {format!r} is not one of {', '.join(map(repr, FORMATS))}")
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if max_batch_size is not None and (type(max_batch_size) is not int or not 0 < max_batch_size < 2**31):
        raise UsageError(f"max_batch_size must be a positive 32-bit integer, not {max_batch_size!r}")
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"tolerance must be zero or more, not {tolerance!r}")
    _check_name(name)
    folder = locate(repository, client) / name
    if _rank() != 0:
        return None

    file_format = FORMATS[format]()
    model = unwrapped(model)
    wrapper = signature.Positional(model, signature.Example(model, example))
    device = next(wrapper.parameters(), wrapper.example.tensors[0]).device
    with tempfile.TemporaryDirectory(prefix="gradwire-") as scratch:
        with _evaluating(wrapper, device):
            stand_ins = StandIns(model, device)
            batches = _batches(wrapper, stand_ins, device)
            if batches.has_offsets and max_batch_size is not None:
                raise UsageError(
                    "Triton cannot batch ids that are divided by offsets: leave out max_batch_size, or pass "
                    "bags as the rows of a matrix, filled up with the table's padding_idx"
                )
            inputs, outputs = _signature(wrapper, batches, file_format, input_names, output_names)
            config = Config(name, file_format, max_batch_size, inputs, outputs, not batches.has_offsets)
            versions.check_config(folder, config)  # fail before the slow part

            path = Path(scratch, file_format.file_name)
            config = _convert_and_compare(wrapper, stand_ins, batches, config, path, tolerance)
        return versions.publish(folder, config, path)


def _rank() -> int:
    """Waits for no other worker, as `gw.init()` might."""
    settings = world.current().settings if world.is_initialized() else Settings.from_environment()
    if settings.elastic:  # the environment holds the rank that this process started with
        return membership.join(settings).settings.rank
    if settings.workers == 1 and torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return settings.rank


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not _PLAIN_NAME.fullmatch(name):
        raise UsageError(f"the name {name!r} may hold only letters, digits, '_', and inner '.' or '-'")


def _batches(wrapper: signature.Positional, stand_ins: StandIns, device: torch.device) -> Batches:
    tensors = [tensor.detach().to(device) for tensor in wrapper.example.tensors]
    batches = Batches(tensors, stand_ins.bag_calls(lambda: _call(wrapper, tensors, "the example")))
    if batches.free_widths:
        results = _run_eagerly(wrapper, batches, _TRACED_ROWS)[1]
        try:
            wider = _run_eagerly(wrapper, batches, _TRACED_ROWS, extra_width=1)[1]
        except ExportError:
            wider = []
        if [each.shape for each in wider] != [each.shape for each in results]:
            batches.free_widths.clear()  # something beside the bags needs that very width
    return batches


@contextmanager
def _evaluating(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode, at full precision, leaving modes and random state as they were: training may go on."""
    modes = [(module, module.training) for module in model.modules()]
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        full_precision(),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            model.eval()
            yield
        finally:
            for module, mode in modes:
                module.training = mode


def _call(wrapper: signature.Positional, batch: Tensors, label: str) -> Any:
    try:
        with torch.no_grad():
            return wrapper.example.call(wrapper.model, batch)
    except Exception as error:
        raise ExportError(f"the model fails on {label}: {error!r}") from error


def _run_eagerly(
    wrapper: signature.Positional, batches: Batches, rows: int, extra_width: int = 0
) -> tuple[list[str] | None, Tensors]:
    result = _call(wrapper, batches.resized(rows, extra_width), f"the example at batch size {rows}")
    names, tensors = signature.named_tensors(result, "the model's result")
    for index, tensor in enumerate(tensors):
        if tensor.shape[:1] != (rows,):
            raise ExportError(
                f"at batch size {rows}, output {index} has the shape {tuple(tensor.shape)}: "
                "Triton needs the batch axis first in every output"
            )
    return names, tensors


def _signature(
    wrapper: signature.Positional,
    batches: Batches,
    file_format: Format,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> tuple[list[signature.Port], list[signature.Port]]:
    result_names, results = _run_eagerly(wrapper, batches, _TRACED_ROWS)
    result_names = result_names or signature.numbered("output", len(results))
    example = wrapper.example
    inputs = _ports(file_format, "input", input_names or example.input_names(), example.tensors)
    outputs = _ports(file_format, "output", output_names or result_names, results)
    for position in batches.free_widths:
        inputs[position] = inputs[position]._replace(shape=(signature.FREE,))
    names = [port.name for port in inputs + outputs]
    if len(set(names)) < len(names):
        raise UsageError(f"the names {names} are not distinct: pass input_names= or output_names=")
    return inputs, outputs


def _ports(file_format: Format, kind: str, names: Sequence[str], tensors: Tensors) -> list[signature.Port]:
    if isinstance(names, str) or len(names) != len(tensors):
        raise UsageError(f"{kind}_names must be a list of {len(tensors)} names, not {names!r}")
    for name in names:
        _check_name(name)
    return list(map(signature.port, file_format.tensor_names(names), tensors))


def _convert_and_compare(
    wrapper: signature.Positional,
    stand_ins: StandIns,
    batches: Batches,
    config: Config,
    path: Path,
    tolerance: float | None,
) -> Config:
    """The references come from the tables themselves. Gives the config that the converted model needs."""
    # Twice the whole example has at least two ids in any input that has one.
    traced_rows = _TRACED_ROWS * (batches.size if batches.has_offsets else 1)
    # Neither size is the traced one, nor is the width of a bag, so one that was baked in shows.
    sizes = (1, max(min(batches.size, _MAX_COMPARED_ROWS), _TRACED_ROWS + 1))
    references = [_run_eagerly(wrapper, batches, rows)[1] for rows in sizes]
    try:
        with stand_ins.in_place():
            batch = batches.resized(traced_rows, extra_width=1)
            device = config.format.write(wrapper, batch, config.inputs, config.outputs, path)
        run = config.format.read(path, config.inputs, config.outputs)
        with torch.no_grad():
            converted = [run(batches.resized(rows)) for rows in sizes]
    except Exception as error:
        raise ExportError(
            f"the model cannot be made into a {path.name} that takes any batch size; "
            f"the other format may work. The cause: {error}"
        ) from error
    for rows, expected, actual in zip(sizes, references, converted, strict=True):
        for port, eager, reloaded in zip(config.outputs, expected, actual, strict=True):
            _compare(f"at batch size {rows}, {port.name!r}", port, eager.cpu(), reloaded.cpu(), tolerance)
    return config._replace(device=device)


def _compare(
    label: str, port: signature.Port, eager: torch.Tensor, reloaded: torch.Tensor, tolerance: float | None
) -> None:
    if eager.shape[1:] != port.shape:
        raise ExportError(f"{label} has the shape {tuple(eager.shape)}: only its first axis may vary")
    if eager.isnan().any():
        raise ExportError(f"{label} holds NaN in the eager model: check the weights and the example")
    relative = absolute = 0.0
    if eager.is_floating_point():
        default = 2e-2 if eager.dtype == torch.float16 else 1e-3
        relative = default if tolerance is None else tolerance
        # Values near zero are judged against the output's typical size, whatever its unit.
        magnitudes = eager[eager.isfinite() & (eager != 0)].abs().double()
        absolute = relative * (magnitudes.median().item() if len(magnitudes) else relative)
    try:
        torch.testing.assert_close(reloaded, eager, rtol=relative, atol=absolute)
    except AssertionError as difference:
        raise ExportError(
            f"{label} differs between the converted and the eager model. Look for randomness, or for Python "
            f"branches on sizes or values; if it is only rounding, raise tolerance=.\n{difference}"
        ) from None
