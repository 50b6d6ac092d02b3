"""Loading and saving tensors and arrays, in the format that the file's name says."""

from __future__ import annotations

import errno
import io
import os
import pickle
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple, cast

from gradwire.errors import Error, UsageError
from gradwire.storage.errors import DamagedError
from gradwire.storage.location import Location
from gradwire.storage.progress import ProgressBar
from gradwire.storage.urls import Url, locate

_OPT_IN = "Loading a pickle can run any code: pass allow_pickle=True only if you trust the file"
_PARSER_ERRORS = (
    ValueError,
    EOFError,
    RuntimeError,
    pickle.UnpicklingError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def load(url: Url, *, allow_pickle: bool = False, client: Any = None) -> Any:
    """Read an array (`.npy`), a dict of arrays (`.npz`) or a dict of CPU tensors (`.safetensors`, `.params`).

    Pickles (`.pt`, `.pth`, `.pkl`, `.pickle`, and arrays of objects) need `allow_pickle=True`.
    """
    location = locate(url, client)
    file_format = _format_of(location)
    if file_format.is_pickle and not allow_pickle:
        raise UsageError(f"{location} is a pickle. {_OPT_IN}")
    with ProgressBar(location.name) as progress, io.BufferedReader(location.reader(progress)) as source:
        try:
            return file_format.read(source, allow_pickle)
        except Exception as error:
            if not _shows_damage(error):
                raise
            if "allow_pickle" in str(error) and not allow_pickle:
                raise UsageError(f"{location} holds a pickle, or is no NumPy file. {_OPT_IN}") from None
            raise DamagedError(f"{location} is damaged, or not in the format of its name: {error}") from error


def save(url: Url, value: Any, *, client: Any = None) -> None:
    """Write what `load` reads. Tensors and arrays are converted to whichever the format holds."""
    location = locate(url, client)
    file_format = _format_of(location)
    with ProgressBar(location.name) as progress:
        file_format.write(location, value, progress)


def _shows_damage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.EINVAL  # a broken archive makes its reader seek before the start
    return isinstance(error, _PARSER_ERRORS) and not isinstance(error, Error)


def _as_array(value: Any) -> Any:
    import numpy as np

    try:
        array = np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"NumPy cannot hold this value ({error}); try a .safetensors file") from None
    if array.dtype.hasobject:
        raise UsageError(f"a {type(value).__name__} of objects is no plain array; for a dict, use .npz")
    return array


def _named(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise UsageError(
            f"this format holds a dict of tensors or arrays by name, not a {type(value).__name__}"
        )
    return value


def _read_numpy(source: IO[bytes], allow_pickle: bool) -> Any:
    import numpy as np

    loaded = np.load(source, allow_pickle=allow_pickle)
    return dict(loaded) if isinstance(loaded, np.lib.npyio.NpzFile) else loaded


def _write_npy(sink: IO[bytes], value: Any) -> None:
    import numpy as np

    np.save(sink, _as_array(value), allow_pickle=False)


def _write_npz(sink: IO[bytes], value: Any) -> None:
    # Not `np.savez`, which takes names as keywords and so cannot hold an array named "file".
    with zipfile.ZipFile(sink, "w") as archive:
        for name, item in _named(value).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_npy(member, item)


def _read_safetensors(source: IO[bytes], allow_pickle: bool) -> Any:
    import safetensors.torch

    try:
        return safetensors.torch.load(source.read())
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from None


def _write_safetensors(location: Location, value: Any, progress: ProgressBar) -> None:
    import torch

    from gradwire.storage import tensor_file, tensors

    named = dict(_named(value))
    try:
        for name, item in named.items():
            named[name] = item.detach() if torch.is_tensor(item) else torch.from_numpy(_as_array(item).copy())
    except (TypeError, ValueError) as error:
        raise UsageError(f"safetensors cannot hold one of these values ({error}); try a .pt file") from None
    for name, tensor in named.items():
        if tensor.layout != torch.strided or name == tensor_file.METADATA_KEY:
            raise UsageError(f"safetensors cannot hold {name!r}, which is sparse or a reserved name")
    tensors.write(location, named, progress)


def _read_mxnet(source: IO[bytes], allow_pickle: bool) -> Any:
    from gradwire.storage import mxnet

    return mxnet.read(source)


def _refuse_mxnet(location: Location, value: Any, progress: ProgressBar) -> None:
    raise UsageError(f"{location} would be in MXNet's format, which is only read; save a .safetensors file")


def _read_torch(source: IO[bytes], allow_pickle: bool) -> Any:
    import torch

    return torch.load(source, map_location="cpu", weights_only=False)


def _write_torch(sink: IO[bytes], value: Any) -> None:
    import torch

    torch.save(value, sink)


class _Format(NamedTuple):
    read: Callable[[IO[bytes], bool], Any]
    write: Callable[[Location, Any, ProgressBar], None]
    is_pickle: bool = False


def _streamed(write: Callable[[IO[bytes], Any], None]) -> Callable[[Location, Any, ProgressBar], None]:
    def publish(location: Location, value: Any, progress: ProgressBar) -> None:
        with location.writer(progress=progress) as sink:
            write(cast(IO[bytes], sink), value)

    return publish


_TORCH = _Format(_read_torch, _streamed(_write_torch), is_pickle=True)
_PICKLE = _Format(
    lambda source, _: pickle.load(source), _streamed(lambda sink, value: pickle.dump(value, sink)), True
)
_FORMAT_BY_SUFFIX = {
    ".npy": _Format(_read_numpy, _streamed(_write_npy)),
    ".npz": _Format(_read_numpy, _streamed(_write_npz)),
    ".safetensors": _Format(_read_safetensors, _write_safetensors),
    ".params": _Format(_read_mxnet, _refuse_mxnet),
    ".pt": _TORCH,
    ".pth": _TORCH,
    ".pkl": _PICKLE,
    ".pickle": _PICKLE,
}


def _format_of(location: Location) -> _Format:
    suffix = os.path.splitext(location.name)[1].lower()
    if suffix not in _FORMAT_BY_SUFFIX:
        raise UsageError(f"the name {location} must end in one of {', '.join(_FORMAT_BY_SUFFIX)}")
    return _FORMAT_BY_SUFFIX[suffix]
