"""Mutual proof of the job's secret, which itself never crosses the wire.

    listener: MAGIC, its nonce
    caller:   its nonce, its generation, HMAC(secret, "caller" + both nonces + generation)
    listener: verdict, its generation, HMAC(secret, "listener" + both nonces + verdict + generation)

Messages have fixed sizes, so nothing is parsed or allocated for a peer that has proved nothing. Fresh nonces
rule out replay, and the labels rule out reflection. Later frames are neither encrypted nor signed.
"""

import hmac
import secrets
import select
import socket
import struct

from gradwire.errors import AuthenticationError, ProtocolError
from gradwire.runtime.clock import Deadline

MAGIC = b"gradwire/1\n"
_NONCE_BYTES = 16
_CLAIM = struct.Struct(f"<{_NONCE_BYTES}sq")
_VERDICT = struct.Struct("<Bq")
_PROOF_BYTES = 32
ANSWER_BYTES = _CLAIM.size + _PROOF_BYTES
_ACCEPTED, _WRONG_SECRET, _WRONG_GENERATION = range(3)


def new_challenge() -> bytes:
    return MAGIC + secrets.token_bytes(_NONCE_BYTES)


def judge(secret: bytes, generation: int | None, challenge: bytes, answer: bytes) -> tuple[bool, bytes]:
    """The listener's side: whether to serve the caller, and the reply to send either way."""
    claim, proof = answer[: _CLAIM.size], answer[_CLAIM.size :]
    if not hmac.compare_digest(proof, _prove(secret, b"caller", challenge, claim)):
        return False, _VERDICT.pack(_WRONG_SECRET, 0) + bytes(_PROOF_BYTES)
    accepted = generation is None or generation == _CLAIM.unpack(claim)[1]
    verdict = _VERDICT.pack(_ACCEPTED if accepted else _WRONG_GENERATION, generation or 0)
    return accepted, verdict + _prove(secret, b"listener", challenge, claim, verdict)


def introduce(sock: socket.socket, secret: bytes, generation: int, peer: str) -> None:
    """The caller's side, on a blocking socket that has a timeout."""
    challenge = _read(sock, len(MAGIC) + _NONCE_BYTES)
    if not challenge.startswith(MAGIC):
        raise ProtocolError(f"{peer} does not speak this version of gradwire's protocol; check the address")
    claim = _CLAIM.pack(secrets.token_bytes(_NONCE_BYTES), generation)
    sock.sendall(claim + _prove(secret, b"caller", challenge, claim))
    verdict, proof = _read(sock, _VERDICT.size), _read(sock, _PROOF_BYTES)
    if not hmac.compare_digest(proof, _prove(secret, b"listener", challenge, claim, verdict)):
        raise AuthenticationError(f"{peer} holds another secret; give both ends the same one")
    outcome, current = _VERDICT.unpack(verdict)
    if outcome != _ACCEPTED:
        raise ProtocolError(f"{peer} serves generation {current} of the job, and refused {generation}")


def _prove(secret: bytes, *parts: bytes) -> bytes:
    return hmac.digest(secret, b"".join(parts), "sha256")


def _read(sock: socket.socket, count: int) -> bytes:
    data, deadline, poller = b"", Deadline(sock.gettimeout()), select.poll()
    poller.register(sock, select.POLLIN)
    while len(data) < count:
        # The socket's own timeout would run on while both ends were suspended.
        if not deadline.wait(lambda seconds: poller.poll(1000 * seconds)):
            raise TimeoutError("timed out")
        if not (more := sock.recv(count - len(data))):
            raise ConnectionResetError("the connection ended during the handshake")
        data += more
    return data
