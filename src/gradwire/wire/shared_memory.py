"""Memory that processes on one host share.

A segment is a memfd: it has no name, so only a peer that was sent its descriptor can attach, the kernel frees
it when the last process lets go, and the size of /dev/shm does not limit it.
"""

import contextlib
import ctypes
import mmap
import os

_MFD_CLOEXEC = 1


def _memfd_create(name: str) -> int:
    """The C library's, since conda's builds of Python lack `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("this system has no memfd_create")
    if (descriptor := create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SharedMemory:
    """One mapped segment, at first all zeros. Send `descriptor` over a local `Connection` to share it."""

    def __init__(self, descriptor: int) -> None:
        """Attaches to a segment, and takes over its descriptor."""
        self.descriptor = descriptor
        try:
            self.nbytes = os.fstat(descriptor).st_size
            self.mapping = mmap.mmap(descriptor, self.nbytes)
        except BaseException:
            self._close_descriptor()
            raise
        self.view = memoryview(self.mapping)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.mapping))

    @classmethod
    def create(cls, nbytes: int, label: str) -> "SharedMemory":
        """Raises OSError where the system has no memfd."""
        descriptor = _memfd_create(f"gradwire-{label}")
        try:
            os.ftruncate(descriptor, max(nbytes, 1))
        except BaseException:
            os.close(descriptor)
            raise
        return cls(descriptor)

    def close(self) -> None:
        """Lets go. Arrays made from `view` keep the memory mapped for as long as they live."""
        self._close_descriptor()
        # Not `release()`: torch.frombuffer keeps a reference to the view, but holds no export on it.
        self.view = memoryview(b"")
        with contextlib.suppress(BufferError):
            self.mapping.close()

    def __del__(self) -> None:
        self._close_descriptor()

    def _close_descriptor(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
