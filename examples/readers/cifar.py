"""CIFAR-10 in its binary form: each record is a label and three planes of 32 x 32 bytes."""

from pathlib import Path

import numpy as np

from .files import DataError, find, open_bytes

CLASSES = 10
_RECORD_BYTES = 1 + 3 * 32 * 32
_PATTERNS = {"train": "data_batch_*.bin*", "test": "test_batch.bin*"}


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Images as bytes of shape (count, 3, 32, 32), and their labels, for "train" or "test"."""
    paths = find(folder, _PATTERNS[split], "unpack cifar-10-binary.tar.gz there")
    # A file may lie beside its compressed copy.
    parts = {path.name.partition(".")[0]: path for path in reversed(paths)}
    records = np.concatenate([_records(path) for path in sorted(parts.values())])
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].astype(np.int64)


def _records(path: Path) -> np.ndarray:
    with open_bytes(path) as file:
        data = np.frombuffer(file.read(), np.uint8)
    if not len(data) or len(data) % _RECORD_BYTES:
        raise DataError(f"{path}: record {len(data) // _RECORD_BYTES + 1} is cut short; fetch the file again")
    records = data.reshape(-1, _RECORD_BYTES)
    if len(wrong := np.flatnonzero(records[:, 0] >= CLASSES)):
        raise DataError(f"{path}, record {wrong[0] + 1}: the label {records[wrong[0], 0]} is not 0 to 9")
    return records
