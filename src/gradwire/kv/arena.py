"""Reusable room for the values in flight on one connection. Fresh pages would cost more than the copy."""

# Address space, not memory: only the most that was ever in flight at once gets pages.
ARENA_BYTES = 2 << 30


class Arena:
    """Hands out offsets, always the lowest that fits, so that the same few pages stay in use."""

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._taken: dict[int, int] = {}

    @property
    def is_empty(self) -> bool:
        return not self._taken

    def allocate(self, nbytes: int) -> int | None:
        offset = 0
        for start in sorted(self._taken):
            if start - offset >= nbytes:
                break
            offset = start + self._taken[start]
        if offset + nbytes > self._nbytes:
            return None
        self._taken[offset] = nbytes
        return offset

    def free(self, offset: int) -> None:
        del self._taken[offset]
