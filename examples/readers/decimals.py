"""Numbers with decimal points or decimal commas."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .files import DataError
from .table import Block

_NUMBER = r"^[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?$"
_MAY_BE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


class Numbers:
    """Reads those of one file, whose other cells must tell whether 4.445 and 4,445 are four or thousands.

    The first is four unless the file has decimal commas. The second is four if it has them, and no points.
    """

    def __init__(self) -> None:
        self._has_commas = self._has_points = False
        self._doubtful_point: DataError | None = None  # kept, since a later block may have the first comma

    def read(self, block: Block) -> np.ndarray:
        """As float64, with NaN for a missing value."""
        missing, is_number = block.is_missing(), block.matches(_NUMBER)
        text = pc.if_else(is_number.ravel(), pc.replace_substring(block.text, ",", "."), None)
        values = block.matrix(text.cast(pa.float64()))
        block.require(missing | np.isfinite(values), "a plain number")

        commas, points = (block.matrix(pc.match_substring(block.text, mark)) for mark in ",.")
        doubtful = block.matches(_MAY_BE_THOUSANDS)
        self._has_commas |= (commas & ~doubtful).any()
        self._has_points |= points.any()
        self._doubtful_point = self._doubtful_point or block.fault(
            ~(points & doubtful),
            "unambiguous beside decimal commas (remove the point if it groups thousands, or write a comma)",
        )
        if self._has_commas and self._doubtful_point:
            raise self._doubtful_point
        if self._has_points or not self._has_commas:
            block.require(
                ~(commas & doubtful),
                "unambiguous (remove the comma if it groups thousands, or write a point)",
            )
        return values
