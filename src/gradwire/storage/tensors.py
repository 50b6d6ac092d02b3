"""Dense torch tensors as bytes, and as safetensors files. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Container, Mapping

import numpy as np
import torch

from gradwire.storage import tensor_file
from gradwire.storage.location import Location
from gradwire.storage.progress import ProgressBar

_METADATA = {"format": "pt"}  # what other readers of safetensors look for


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order, as uint8. No copy is made of a contiguous tensor."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _content(tensor: torch.Tensor) -> np.ndarray:
    # Not `.numpy()`, after which the script's own tensor could never be resized.
    return np.from_dlpack(flat_bytes(tensor.cpu())) if tensor.numel() else np.empty(0, np.uint8)


def fingerprint(tensor: torch.Tensor) -> str:
    """Equal for tensors of the same type, shape and bits."""
    return f"{tensor.dtype}{list(tensor.shape)}{tensor_file.checksum(_content(tensor))}"


def from_bytes(content: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor over these bytes. It is no view of them, so autograd treats it as a tensor of its own."""
    if not content.numel():
        return torch.empty(shape, dtype=dtype)
    return content.view(dtype).view(shape).detach()


def write(
    location: Location, named: Mapping[str, torch.Tensor], progress: ProgressBar | None
) -> tensor_file.Digest:
    return tensor_file.write(location, named, _METADATA, progress, _content)


def read(
    location: Location, digest: tensor_file.Digest, wanted: Container[str], progress: ProgressBar | None
) -> dict[str, torch.Tensor]:
    return {
        name: from_bytes(torch.from_numpy(content), getattr(torch, dtype), shape)
        for name, (dtype, shape, content) in tensor_file.read(location, digest, wanted, progress)
    }
