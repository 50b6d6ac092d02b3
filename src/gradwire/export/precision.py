"""Full float32 precision for the length of an export, whichever of torch's two sets of switches is in use.

Reading an older switch, such as `cudnn.allow_tf32`, raises while a newer `fp32_precision` contradicts it.
`torch.export` reads them, so both sets must agree during an export, and be as they were afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_INHERITED = "none"


@contextmanager
def full_precision() -> Iterator[None]:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = [cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    # Each comes after those that it inherits from.
    before = [(switch, switch.fp32_precision) for switch in (backends, cudnn, *operations)]
    for switch, _ in before:
        switch.fp32_precision = _INHERITED
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        allows_tf32 = cudnn.allow_tf32
    except RuntimeError:  # the newer switches now forbid TF32, so only True contradicts them
        allows_tf32 = True
    try:
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        yield
    finally:
        cudnn.allow_tf32 = allows_tf32
        torch.set_float32_matmul_precision(matmul_precision)
        for switch, precision in before:
            switch.fp32_precision = _INHERITED
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision
