"""Which kind of table a key needs."""

from gradwire.kv.placement import KeyPlacement
from gradwire.kv.table.bounded import BoundedTable
from gradwire.kv.table.table import GrowingTable, Table


def new_table(placement: KeyPlacement, part: int, *, draw: bool = True) -> Table:
    """Unless it is to `draw` them, a fixed table's rows start as zeros, which cost nothing."""
    if placement.spec.is_bounded:
        return BoundedTable(placement, part)
    return GrowingTable(placement, part) if placement.spec.max_bytes else Table(placement, part, draw=draw)
