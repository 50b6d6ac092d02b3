"""What a feeder is working on, kept where its supervisor can read it after a crash."""

import mmap

READER, TICKET, SAMPLE = range(3)

IDLE = 0  # in READER
OPENING = -1  # in TICKET: no batch, but the source itself
NO_SAMPLE = -1


class CurrentSample:
    """Three integers in memory that a forked child shares. Writing one costs no system call."""

    def __init__(self) -> None:
        self.slots = memoryview(mmap.mmap(-1, 3 * 8)).cast("q")
        self.mark(IDLE, OPENING)

    def mark(self, reader: int, ticket: int) -> None:
        self.slots[READER], self.slots[TICKET], self.slots[SAMPLE] = reader, ticket, NO_SAMPLE
