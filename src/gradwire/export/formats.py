"""The model formats: how each is written, read back, and named in a Triton config."""

from __future__ import annotations

import importlib.util
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch

from gradwire.errors import UsageError
from gradwire.export.signature import FREE, Port

Tensors = Sequence[torch.Tensor]
Runner = Callable[[Tensors], Tensors]

# One protobuf message holds 2 GiB, graph included. Larger weights go into a second file.
ONNX_SINGLE_FILE_BYTES = 1536 << 20


class Format(Protocol):
    platform: str
    backend: str
    file_name: str

    def tensor_names(self, names: Sequence[str]) -> list[str]:
        """The names under which the backend finds these inputs, or these outputs."""

    def write(
        self, model: torch.nn.Module, batch: Tensors, inputs: list[Port], outputs: list[Port], path: Path
    ) -> torch.device | None:
        """Convert a model of positional tensors into the file or folder `path`.

        Gives the device that the converted model must run on, if it cannot run on any.
        """

    def read(self, path: Path, inputs: list[Port], outputs: list[Port]) -> Runner:
        """Load what `write` wrote, as the server would."""


class Onnx:
    platform = "onnxruntime_onnx"
    backend = "onnxruntime"
    file_name = "model.onnx"

    def __init__(self) -> None:
        missing = [
            name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)
        ]
        if missing:
            raise UsageError(
                f"ONNX export needs {', '.join(missing)}: "
                'run `pip install ".[export]"` in your clone of gradwire'
            )

    def tensor_names(self, names: Sequence[str]) -> list[str]:
        return list(names)

    def write(
        self, model: torch.nn.Module, batch: Tensors, inputs: list[Port], outputs: list[Port], path: Path
    ) -> torch.device | None:
        weights = [*model.parameters(), *model.buffers()]
        split = sum(tensor.numel() * tensor.element_size() for tensor in weights) > ONNX_SINGLE_FILE_BYTES
        if split:
            path.mkdir()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about torch's own internals
            torch.onnx.export(
                model,
                tuple(batch),
                path / self.file_name if split else path,
                input_names=[port.name for port in inputs],
                output_names=[port.name for port in outputs],
                dynamic_shapes=(tuple(map(_free_axes, inputs)),),
                external_data=split,
                verbose=False,
            )
        return None

    def read(self, path: Path, inputs: list[Port], outputs: list[Port]) -> Runner:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        file = path / self.file_name if path.is_dir() else path
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        for tensor in (*session.get_inputs(), *session.get_outputs()):
            if not tensor.shape or isinstance(tensor.shape[0], int):
                raise ValueError(f"the graph gives {tensor.name!r} the fixed shape {tensor.shape}")

        def run(batch: Tensors) -> Tensors:
            arrays = {port.name: tensor.numpy(force=True) for port, tensor in zip(inputs, batch, strict=True)}
            return list(map(torch.from_numpy, session.run([port.name for port in outputs], arrays)))

        return run


def _free_axes(port: Port) -> dict[int, Any]:
    return {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate((FREE, *port.shape)) if size == FREE}


class TorchScript:
    platform = "pytorch_libtorch"
    backend = "pytorch"
    file_name = "model.pt"

    def tensor_names(self, names: Sequence[str]) -> list[str]:
        # The backend reads a tensor's position from what follows the first "__" in its name.
        stems = (re.sub("_+", "_", re.sub(r"__\d+$", "", name)).rstrip("_") for name in names)
        return [f"{stem}__{index}" for index, stem in enumerate(stems)]

    def write(
        self, model: torch.nn.Module, batch: Tensors, inputs: list[Port], outputs: list[Port], path: Path
    ) -> torch.device | None:
        with _without_deprecations():
            traced = torch.jit.trace(model, tuple(batch), check_trace=False)
            traced.save(str(path))
        # Loading moves the weights, but a tensor that `forward` creates stays where it was traced.
        graph = traced.inlined_graph  # a copy, whose nodes die with it
        constants = (node.output() for node in graph.findAllNodes("prim::Constant"))
        devices = [value.toIValue() for value in constants if value.type().kind() == "DeviceObjType"]
        return max(devices, key=lambda device: device.type != "cpu", default=None)

    def read(self, path: Path, inputs: list[Port], outputs: list[Port]) -> Runner:
        with _without_deprecations():
            module = torch.jit.load(path)

        def run(batch: Tensors) -> Tensors:
            result = module(*batch)
            return result if isinstance(result, tuple) else (result,)

        return run


@contextmanager
def _without_deprecations() -> Iterator[None]:
    """Triton's backend needs TorchScript, so the user can do nothing about them. Their class varies."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", r"`?torch\.jit\.\w+`? is (deprecated|not supported)")
        yield


FORMATS: dict[str, Callable[[], Format]] = {"onnx": Onnx, "torchscript": TorchScript}
