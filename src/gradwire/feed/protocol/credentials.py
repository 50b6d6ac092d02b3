"""The secret that a service shares with its clients, and how a gRPC call proves it without sending it."""

import hmac
import os

from gradwire.errors import UsageError
from gradwire.job.settings import clean_secret

NONCE_KEY, PROOF_KEY = "gradwire-nonce-bin", "gradwire-proof-bin"

_MAX_FILE_BYTES = 1 << 20


def proof(secret: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, b"gradwire feed v1" + nonce, "sha256")


def read_secret(path: str | os.PathLike[str]) -> bytes:
    return clean_secret(read_file(path, "secret file"), os.fspath(path))


def read_file(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the {what} {os.fspath(path)!r}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{os.fspath(path)!r} is over 1 MiB, so it is not a {what}")
    return data
