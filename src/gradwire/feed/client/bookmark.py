"""How far a feed has been read, and what moves that place."""

from dataclasses import dataclass

from gradwire.feed.sampling.cursor import UNKNOWN_SIZE
from gradwire.runtime.participant import Participant


@dataclass(eq=False)
class Bookmark(Participant):
    """Feeders belong to no generation, so this is all of a feed that a recovery changes."""

    epoch: int = 0
    position: int = 0
    saved_size: int = UNKNOWN_SIZE  # of the source, in the state that was loaded
    last_share: tuple[int, int] | None = None
    is_restored: bool = False  # a state put it here, and no loop has run since
    is_for_training: bool = False
    is_lost: bool = False

    def restore(self, epoch: int, position: int, saved_size: int) -> None:
        self.start(epoch)
        self.position, self.saved_size, self.is_restored = position, saved_size, True
        self.last_share, self.is_lost = None, False

    def start(self, epoch: int) -> None:
        self.epoch, self.position, self.saved_size, self.is_restored = epoch, 0, UNKNOWN_SIZE, False

    def enter_generation(self) -> None:
        """Returns to where a newcomer's copy is. The State's feeds then move on to the last commit.

        Any other, such as one for validation, was stopped at different steps on different workers.
        """
        self.start(0)
        self.last_share, self.is_lost = None, self.is_for_training
