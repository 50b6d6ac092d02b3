"""How a launcher reports a job that did not succeed."""

from typing import TYPE_CHECKING

from gradwire.errors import Error, UsageError

if TYPE_CHECKING:
    from gradwire.job import Slot


class JobError(Error, RuntimeError):
    """A launched job failed or was stopped. The message ends with the first cause."""

    def __init__(self, message: str, exit_status: int = 1, slot: "Slot | None" = None) -> None:
        super().__init__(message)
        self.exit_status = exit_status
        self.slot = slot


def exit_status(error: Error) -> int:
    """What a command exits with: 2 for a wrong command line, and otherwise the job's status."""
    return error.exit_status if isinstance(error, JobError) else 2 if isinstance(error, UsageError) else 1
