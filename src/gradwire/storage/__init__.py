"""Local files and remote objects behind one interface. Needs no torch, and boto3 only for `s3://`."""

from gradwire.storage.arrays import load, save
from gradwire.storage.cache import cached
from gradwire.storage.errors import (
    CredentialsError,
    DamagedError,
    ExistsError,
    MissingBucketError,
    MissingKeyError,
    StorageError,
    UnreachableError,
)
from gradwire.storage.files import copy, delete, exists, list, open

__all__ = [
    "CredentialsError",
    "DamagedError",
    "ExistsError",
    "MissingBucketError",
    "MissingKeyError",
    "StorageError",
    "UnreachableError",
    "cached",
    "copy",
    "delete",
    "exists",
    "list",
    "load",
    "open",
    "save",
]
