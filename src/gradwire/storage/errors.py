"""What can go wrong with a file. Each error is also the built-in one that file code already catches."""

from gradwire.errors import Error


class StorageError(Error, OSError):
    """A file could not be read, written, listed or deleted."""


class MissingKeyError(StorageError, FileNotFoundError):
    """There is no such file or key."""


class MissingBucketError(StorageError):
    """There is no such bucket.

    Not a `FileNotFoundError`: a mistyped bucket must never pass for "nothing saved yet".
    """


class CredentialsError(StorageError, PermissionError):
    """Credentials are missing, wrong or expired, or do not allow the operation."""


class UnreachableError(StorageError, ConnectionError):
    """The endpoint gave no usable answer, even after retries."""


class ExistsError(StorageError, FileExistsError):
    """Something that was to be created is there already: another writer came first."""


class DamagedError(StorageError):
    """A file does not hold what its format or its checksum promises."""


class ConflictError(StorageError):
    """An exclusive write crossed another request. It took no effect, and must be made again."""
