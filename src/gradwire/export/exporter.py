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
from gradwire.export.config import Config
from gradwire.export.errors import ExportError
from gradwire.export.formats import FORMATS, Format, Tensors
from gradwire.job import Settings
from gradwire.runtime.participant import participants_of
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

    `example` is a batch: a tensor, a tuple of arguments, or a dict of them by name. `format` is "onnx" or
    "torchscript". Nothing is published unless the converted model gives the eager model's results, within
    `tolerance`, and fits the `config.pbtxt` that is there. Only rank 0 exports. Other ranks return None at
    once, so it makes no difference whether they call.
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
    wrapper = signature.Positional(unwrapped(model), example)
    samples = _samples(wrapper, example)
    with _evaluating(wrapper, samples[0].device), tempfile.TemporaryDirectory(prefix="gradwire-") as scratch:
        result_names, results = _run_eagerly(wrapper, samples, _TRACED_ROWS)
        result_names = result_names or signature.numbered("output", len(results))
        inputs = _ports(file_format, "input", input_names or wrapper.input_names(len(samples)), samples)
        outputs = _ports(file_format, "output", output_names or result_names, results)
        names = [port.name for port in inputs + outputs]
        if len(set(names)) < len(names):
            raise UsageError(f"the names {names} are not distinct: pass input_names= or output_names=")
        config = Config(name, file_format, max_batch_size, inputs, outputs)
        versions.check_config(folder, config)  # fail before the slow part

        path = Path(scratch, file_format.file_name)
        _convert_and_compare(wrapper, samples, config, path, tolerance)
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


def _samples(wrapper: signature.Positional, example: Any) -> Tensors:
    for path, module in wrapper.model.named_modules():
        if participants_of(module):
            raise UsageError(
                f"the table of {path or 'the model'} lives in a KVStore, which Triton cannot reach: "
                "replace it with the result of its to_embedding() or to_embedding_bag()"
            )
    tensors = signature.named_tensors(example, "the example")[1]
    if {tuple(tensor.shape[:1]) for tensor in tensors} - {tuple(tensors[0].shape[:1])} or not all(
        tensor.ndim and len(tensor) for tensor in tensors
    ):
        shapes = [tuple(tensor.shape) for tensor in tensors]
        raise UsageError(
            f"the example's tensors must share a first axis, the batch; their shapes are {shapes}"
        )
    device = next(wrapper.parameters(), tensors[0]).device
    return [tensor.detach()[:_MAX_COMPARED_ROWS].to(device) for tensor in tensors]


@contextmanager
def _evaluating(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode, at full precision, leaving modes and random state as they were: training may go on."""
    modes = [(module, module.training) for module in model.modules()]
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            model.eval()
            yield
        finally:
            for module, mode in modes:
                module.training = mode


def _run_eagerly(
    wrapper: signature.Positional, samples: Tensors, rows: int
) -> tuple[list[str] | None, Tensors]:
    try:
        with torch.no_grad():
            result = wrapper.call(signature.resized(samples, rows))
    except Exception as error:
        raise ExportError(f"the model fails on the example at batch size {rows}: {error!r}") from error
    names, tensors = signature.named_tensors(result, "the model's result")
    for index, tensor in enumerate(tensors):
        if tensor.shape[:1] != (rows,):
            raise ExportError(
                f"at batch size {rows}, output {index} has the shape {tuple(tensor.shape)}: "
                "Triton needs the batch axis first in every output"
            )
    return names, tensors


def _ports(file_format: Format, kind: str, names: Sequence[str], tensors: Tensors) -> list[signature.Port]:
    if isinstance(names, str) or len(names) != len(tensors):
        raise UsageError(f"{kind}_names must be a list of {len(tensors)} names, not {names!r}")
    for name in names:
        _check_name(name)
    return list(map(signature.port, file_format.tensor_names(names), tensors))


def _convert_and_compare(
    wrapper: signature.Positional, samples: Tensors, config: Config, path: Path, tolerance: float | None
) -> None:
    inputs, outputs = ([port.name for port in ports] for ports in (config.inputs, config.outputs))
    # Neither size is the traced one, so a batch size that was baked in shows.
    sizes = (1, max(len(samples[0]), _TRACED_ROWS + 1))
    references = [_run_eagerly(wrapper, samples, rows)[1] for rows in sizes]
    try:
        config.format.write(wrapper, signature.resized(samples, _TRACED_ROWS), inputs, outputs, path)
        run = config.format.read(path, inputs, outputs)
        with torch.no_grad():
            converted = [run(signature.resized(samples, rows)) for rows in sizes]
    except Exception as error:
        raise ExportError(
            f"the model cannot be made into a {path.name} that takes any batch size; "
            f"the other format may work. The cause: {error}"
        ) from error
    for rows, expected, actual in zip(sizes, references, converted, strict=True):
        for port, eager, reloaded in zip(config.outputs, expected, actual, strict=True):
            _compare(f"at batch size {rows}, {port.name!r}", port, eager.cpu(), reloaded.cpu(), tolerance)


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
