"""The model formats: how each is written, read back, and named in a Triton config."""

from __future__ import annotations

import importlib.util
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import torch

from gradwire.errors import UsageError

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
        self, model: torch.nn.Module, batch: Tensors, inputs: list[str], outputs: list[str], path: Path
    ) -> None:
        """Convert a model of positional tensors into the file or folder `path`."""

    def read(self, path: Path, inputs: list[str], outputs: list[str]) -> Runner:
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
        self, model: torch.nn.Module, batch: Tensors, inputs: list[str], outputs: list[str], path: Path
    ) -> None:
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
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in batch),),
                external_data=split,
                verbose=False,
            )

    def read(self, path: Path, inputs: list[str], outputs: list[str]) -> Runner:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        file = path / self.file_name if path.is_dir() else path
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        for tensor in (*session.get_inputs(), *session.get_outputs()):
            if not tensor.shape or isinstance(tensor.shape[0], int):
                raise ValueError(f"the graph gives {tensor.name!r} the fixed shape {tensor.shape}")

        def run(batch: Tensors) -> Tensors:
            arrays = {name: tensor.numpy(force=True) for name, tensor in zip(inputs, batch, strict=True)}
            return [torch.from_numpy(array) for array in session.run(outputs, arrays)]

        return run


class TorchScript:
    platform = "pytorch_libtorch"
    backend = "pytorch"
    file_name = "model.pt"

    def tensor_names(self, names: Sequence[str]) -> list[str]:
        # The backend reads a tensor's position from what follows the first "__" in its name.
        stems = (re.sub("_+", "_", re.sub(r"__\d+$", "", name)).rstrip("_") for name in names)
        return [f"{stem}__{index}" for index, stem in enumerate(stems)]

    def write(
        self, model: torch.nn.Module, batch: Tensors, inputs: list[str], outputs: list[str], path: Path
    ) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            torch.jit.trace(model, tuple(batch), check_trace=False).save(str(path))

    def read(self, path: Path, inputs: list[str], outputs: list[str]) -> Runner:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            module = torch.jit.load(path)

        def run(batch: Tensors) -> Tensors:
            result = module(*batch)
            return result if isinstance(result, tuple) else (result,)

        return run


FORMATS: dict[str, Callable[[], Format]] = {"onnx": Onnx, "torchscript": TorchScript}
