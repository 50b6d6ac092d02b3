"""How far a feed has been read, and what moves that place."""

from dataclasses import dataclass

from gradwire.feed.sampling.cursor import UNKNOWN_SIZE, Cursor
from gradwire.runtime.participant import Participant


@dataclass(eq=False)
class Bookmark(Participant):
    """Feeders belong to no generation, so this is all of a feed that a recovery changes."""

    epoch: int = 0
    position: int = 0
    # What the position points into, as of the last batch or state. So all workers know the same of it.
    size: int = UNKNOWN_SIZE
    order: int = 0
    fingerprint: int = 0
    last_share: tuple[int, int] | None = None
    is_restored: bool = False  # a state put it here, and no loop has run since
    is_for_training: bool = False
    is_lost: bool = False

    def restore(self, cursor: Cursor) -> None:
        self.start(cursor.epoch)
        if cursor.position:  # between epochs nothing points into the order, so the source is free to change
            self.position, self.size, self.order = cursor.position, cursor.size, cursor.order
        self.fingerprint, self.is_restored = cursor.fingerprint, True
        self.last_share, self.is_lost = None, False

    def start(self, epoch: int) -> None:
        self.epoch, self.position, self.size, self.order, self.is_restored = epoch, 0, UNKNOWN_SIZE, 0, False

    def enter_generation(self) -> None:
        """Returns to where a newcomer's copy is. The State's feeds then move on to the last commit.

        Any other, such as one for validation, was stopped at different steps on different workers.
        """
        self.start(0)
        self.last_share, self.is_lost, self.fingerprint = None, self.is_for_training, 0
