"""A source, pickled for a job's feeders.

Equal sources give equal bytes in every worker, so a feeder takes and builds one copy for all of them.
"""

import hashlib
import io
import pickle
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import torch

from gradwire.errors import UsageError
from gradwire.feed.batch.codec import is_dense, tensor_bytes
from gradwire.feed.batch.maker import Collate
from gradwire.feed.errors import FAILURES
from gradwire.feed.protocol.fidelity import differing_sample, is_open_file, may_lose_state
from gradwire.feed.sampling.seeding import generators_preserved
from gradwire.feed.sources.dataset import is_map_style

_BLANK_FILE = "<dynamic-code>"
_REMEDY = "pass a function that opens the files and builds the dataset, and each feeder will call it"


class PickledSource(NamedTuple):
    digest: str
    data: bytes
    classes: list[type]  # those of the script, which a feeder cannot import and so gets by value


def pickle_source(source: Any, collate_fn: Collate | None) -> PickledSource:
    """Raises `UsageError` for a source that would not arrive intact."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump((source, collate_fn))
        pickler.dump(pickler.classes)
    except Exception as error:
        raise UsageError(f"gw.Feed cannot pickle its source for the feeders ({error}); {_REMEDY}") from error
    data = file.getvalue()
    # Only on suspicion, since it takes a second copy of the dataset, and loads samples in the worker.
    suspects = sorted(kind.__name__ for kind in pickler.kinds if may_lose_state(kind))
    if suspects and is_map_style(source):
        _check_copy(source, data, suspects)
    return PickledSource(hashlib.sha256(data).hexdigest(), data, pickler.classes)


def unpickle_source(data: memoryview) -> tuple[Any, Collate | None, list[type]]:
    """Runs the sender's code: call this only for a peer that has proved the job's secret."""
    unpickler = pickle.Unpickler(io.BytesIO(data))
    source, collate_fn = unpickler.load()
    return source, collate_fn, unpickler.load()


def _check_copy(dataset: Any, data: bytes, suspects: list[str]) -> None:
    try:
        with generators_preserved():
            copy, _, _ = unpickle_source(memoryview(data))
    except FAILURES:  # it may work on the feeders' hosts; if not, they will report it
        return
    if (index := differing_sample(dataset, copy)) is not None:
        raise UsageError(
            f"gw.Feed cannot send its source to the feeders intact: a pickled copy gives another sample "
            f"{index}. Make {' and '.join(suspects)} pickle all that samples depend on, or {_REMEDY}"
        )


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.classes: list[type] = []
        self.kinds: set[type] = set()  # of all objects but the built-in ones

    def reducer_override(self, value: Any) -> Any:
        if is_open_file(value):
            raise pickle.PicklingError(f"it holds the open file {getattr(value, 'name', value)!r}")
        self.kinds.add(type(value))
        # torch's own pickle holds a memory address.
        if _is_plain(value):
            return _tensor, (pickle.PickleBuffer(tensor_bytes(value).data), value.dtype, tuple(value.shape))
        if isinstance(value, CodeType):
            # cloudpickle blanks the file's name, without which a remote traceback shows no place and no line.
            build, arguments = self.dispatch_table[CodeType](value)
            return build, tuple(value.co_filename if part == _BLANK_FILE else part for part in arguments)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
            # cloudpickle tags a class with a random name, to know it if it comes back. Its number does that.
            build, arguments, *rest = reduced
            if len(arguments) > 2 and isinstance(arguments[-2], str) and len(arguments[-2]) == 32:
                return build, (*arguments[:-2], None, arguments[-1]), *rest
        return reduced


def _is_plain(value: Any) -> bool:
    if not is_dense(value):
        return False
    return value.is_cpu and not value.requires_grad and value.is_contiguous() and value.numel() > 0


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)
