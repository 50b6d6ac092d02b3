"""The secret that a service shares with its clients, and how a gRPC call proves it without sending it."""

import hmac
import os

from gradwire.errors import UsageError
from gradwire.job.settings import MIN_SECRET_LENGTH

NONCE_KEY, PROOF_KEY = "gradwire-nonce-bin", "gradwire-proof-bin"

_MAX_FILE_BYTES = 1 << 20


def proof(secret: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, b"gradwire feed v1" + nonce, "sha256")


def clean_secret(secret: str | bytes) -> bytes:
    """Without what editors add to a file, so that a secret is the same however it was passed on."""
    if not isinstance(secret, (str, bytes)):
        raise UsageError(
            f"a secret is text or bytes, not a {type(secret).__name__}; for a file, use secret_file"
        )
    data = os.fsencode(secret)
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) and b"\0" in data:
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(b"\xef\xbb\xbf").strip()
    if len(data) < MIN_SECRET_LENGTH:
        raise UsageError(
            f"the feed service's secret is shorter than {MIN_SECRET_LENGTH} characters: "
            "make one with `openssl rand -hex 32`"
        )
    return data


def read_file(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the {what} {os.fspath(path)!r}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{os.fspath(path)!r} is over 1 MiB, so it is not a {what}")
    return data
