"""Requests to S3: one client per process, retries, and errors that say which thing is wrong."""

from __future__ import annotations

import logging
import os
import random
import re
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from gradwire.errors import UsageError
from gradwire.runtime.context import context
from gradwire.storage import errors

Result = TypeVar("Result")

# An endpoint that has answered before is probably restarting; one that never has is probably mistyped.
OUTAGE_PATIENCE_S = 60.0
FIRST_CONTACT_PATIENCE_S = 4.0

_AWS_DOMAINS = ("amazonaws.com", "amazonaws.com.cn", "api.aws")
_TRANSIENT_CODES = {
    "BadDigest",
    "IncompleteBody",
    "InternalError",
    "OperationAborted",
    "RequestTimeout",
    "SlowDown",
}
_CREDENTIAL_CODES = {"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"}
_CREDENTIALS_REMEDY = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role in use"
_SECRETS = re.compile(
    r"(?i)(?<=://)[^/\s'\"]+(?=@)"
    r"|((?:security-token|signature|secret_?access_?key|session_?token)['\"]?\s*[:=>]\s*(?:b?['\"])?)"
    r"[^\s'\"<,&]+"
)


class _Clients:
    """Kept by process id: a client that crosses a fork shares its sockets, and returns other requests' bytes.

    There is no lock, because a fork could copy it while held. A race costs one spare client.
    """

    def __init__(self) -> None:
        self.default_by_pid: dict[int, tuple[dict[str, str], Any]] = {}
        self.pid_by_explicit: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.answered: weakref.WeakSet[Any] = weakref.WeakSet()


class RefusedError(errors.StorageError):
    """The endpoint refused a request for a reason that has no class of its own."""

    code = ""


def is_on(endpoint: str, *domains: str) -> bool:
    return (urlsplit(endpoint).hostname or "").endswith(tuple(f".{domain}" for domain in domains))


def redact(text: str) -> str:
    """`text` without tokens, signatures, secret keys and the passwords of URLs."""
    return _SECRETS.sub(lambda match: f"{match[1] or ''}***", text)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    if record.exc_info:
        record.exc_text, record.exc_info = redact(logging.Formatter().formatException(record.exc_info)), None
    return True


def _guard_boto_logs() -> None:
    # At level DEBUG these print signed headers, and the replies that carry temporary credentials.
    for name in ("auth", "endpoint", "parsers", "regions", "hooks", "configprovider"):
        logging.getLogger(f"botocore.{name}").addFilter(_redact_record)


def client_for(explicit: Any) -> Any:
    """The client to use in this process: `explicit`, or else one from the standard AWS settings."""
    clients, pid = context.part(_Clients), os.getpid()
    if explicit is not None:
        if clients.pid_by_explicit.get(explicit) != pid:
            _guard_boto_logs()
            explicit.close()  # drops idle connections, which may be a parent's; the client stays usable
            clients.pid_by_explicit[explicit] = pid
        return explicit
    # boto3 reads these itself. They are compared only so that a change takes effect.
    variables = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
    known = clients.default_by_pid.get(pid)
    if known is None or known[0] != variables:
        known = clients.default_by_pid[pid] = (variables, _new_client())
    return known[1]


def _new_client() -> Any:
    try:
        import boto3
        from botocore import exceptions
        from botocore.config import Config
    except ImportError:
        raise UsageError(
            's3:// URLs need boto3: run `pip install ".[s3]"` in your clone of gradwire'
        ) from None
    _guard_boto_logs()
    config = Config(
        connect_timeout=5, read_timeout=60, max_pool_connections=64, retries={"total_max_attempts": 1}
    )
    try:
        session = boto3.session.Session()
        client = session.client("s3", config=config)
        if is_on(client.meta.endpoint_url, *_AWS_DOMAINS) or "AWS_REQUEST_CHECKSUM_CALCULATION" in os.environ:
            return client
        # Google, Backblaze and others refuse boto's own checksums. Without them, it signs the body's SHA-256.
        plain = Config(
            request_checksum_calculation="when_required", response_checksum_validation="when_required"
        )
        return session.client("s3", config=config.merge(plain))
    except exceptions.BotoCoreError as error:
        raise errors.CredentialsError(f"{redact(str(error))}: {_CREDENTIALS_REMEDY}") from None
    except ValueError as error:
        raise UsageError(f"{redact(str(error))}: AWS_ENDPOINT_URL looks like https://host:port") from None


def request(
    explicit: Any,
    action: str,
    send: Callable[[Any], Result],
    *,
    cancelled: threading.Event | None = None,
    patience_s: float | None = None,
) -> Result:
    """Call `send(client)` until it succeeds, fails for good or runs out of patience.

    `action` completes "cannot ..." in an error. `send` must be safe to repeat.
    """
    client, clients = client_for(explicit), context.part(_Clients)
    cancelled = cancelled or threading.Event()
    failing_since = None
    pause_s = 0.1
    while True:
        try:
            result = send(client)
        except Exception as error:
            failure = _classify(error, action, client.meta.endpoint_url)
            if failure is None:
                raise
            if isinstance(error, client.exceptions.ClientError):
                clients.answered.add(client)
        else:
            clients.answered.add(client)
            return result
        # Raised outside the handler, so that boto's own message is not printed along with it.
        if isinstance(failure, errors.CredentialsError) and explicit is None:
            clients.default_by_pid.pop(os.getpid(), None)  # look for credentials afresh next time
        if not isinstance(failure, errors.UnreachableError):
            raise failure
        failing_since = failing_since or time.monotonic()
        usual_s = OUTAGE_PATIENCE_S if client in clients.answered else FIRST_CONTACT_PATIENCE_S
        deadline = failing_since + (usual_s if patience_s is None else patience_s)
        # SystemRandom leaves the script's random state alone, which must not depend on retries.
        jitter = random.SystemRandom().uniform(0.5, 1)
        if time.monotonic() >= deadline or cancelled.wait(pause_s * jitter):
            raise failure
        pause_s = min(2 * pause_s, 2.0)


def _classify(error: Exception, action: str, endpoint: str) -> Exception | None:
    """Our error for one of boto's, or None if it is not boto's. Only `UnreachableError` is worth a retry."""
    import urllib3
    from botocore import exceptions as boto

    def because(reason: str) -> str:
        return f"cannot {action}: {redact(reason)}"

    if isinstance(error, errors.StorageError):
        return error
    if isinstance(error, boto.ClientError):
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        answer = f"{endpoint} answered {code} ({error.response.get('Error', {}).get('Message', '')})"
        if code == "NoSuchBucket":
            return errors.MissingBucketError(because(f"{endpoint} has no such bucket; create it first"))
        if code == "NoSuchKey":
            return errors.MissingKeyError(because("there is no such key"))
        if code in _TRANSIENT_CODES or status in (408, 429, 500, 502, 503, 504):
            return errors.UnreachableError(because(f"{answer}, also when retried"))
        if status in (401, 403) or code in _CREDENTIAL_CODES:
            return errors.CredentialsError(because(f"{answer}; {_CREDENTIALS_REMEDY}"))
        if code == "ConditionalRequestConflict":
            return errors.ConflictError(because("another request changed it meanwhile; write it again"))
        refusal = RefusedError(because(answer))
        refusal.code = code
        return refusal
    if isinstance(
        error,
        boto.NoCredentialsError
        | boto.PartialCredentialsError
        | boto.CredentialRetrievalError
        | boto.SSOError
        | boto.TokenRetrievalError,
    ):
        return errors.CredentialsError(because(f"{error}; {_CREDENTIALS_REMEDY}"))
    if isinstance(error, boto.ParamValidationError):
        return UsageError(because(str(error)))
    if isinstance(
        error,
        boto.ConnectionError
        | boto.HTTPClientError
        | boto.IncompleteReadError
        | boto.FlexibleChecksumError
        | urllib3.exceptions.HTTPError
        | ConnectionError,
    ):
        reason = f"{endpoint} is unreachable ({error}); check AWS_ENDPOINT_URL and the network"
        return errors.UnreachableError(because(reason))
    if isinstance(error, boto.BotoCoreError):
        return errors.StorageError(because(str(error)))
    return None
