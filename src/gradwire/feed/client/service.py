"""Names a running `gradwire feed serve` as the source of a feed."""

import os

from gradwire.errors import UsageError
from gradwire.feed.client.directory import FeederDirectory
from gradwire.feed.protocol.addresses import SERVICE_PORT, parse_address
from gradwire.feed.protocol.credentials import read_file, read_secret
from gradwire.job.settings import clean_secret


class Service:
    """A source for `gw.Feed`: one or more services, as `host:port`, that all serve the same data.

    Give their `secret`, or the `secret_file` that holds it. `name` is the function to read, if they serve
    several. With `grpc_only`, batches travel through the service's one port. With `tls_ca`, the file of the
    certificate to trust, they do so encrypted. A service that stays out of reach for `connect_timeout_s`
    is given up.
    """

    def __init__(
        self,
        *addresses: str,
        secret: str | bytes | None = None,
        secret_file: str | os.PathLike[str] | None = None,
        name: str | None = None,
        grpc_only: bool = False,
        tls_ca: str | os.PathLike[str] | None = None,
        connect_timeout_s: float = 60.0,
    ) -> None:
        if not addresses:
            raise UsageError("a Service needs the address of at least one `gradwire feed serve`")
        if (secret is None) == (secret_file is None):
            raise UsageError("a Service takes either secret or secret_file: give one")
        if not (isinstance(connect_timeout_s, (int, float)) and connect_timeout_s >= 0):
            raise UsageError(f"a Service needs a connect_timeout_s of 0 or more, not {connect_timeout_s!r}")
        # Users' pickles hold the names of these attributes.
        self._endpoints = list(dict.fromkeys(parse_address(address, SERVICE_PORT) for address in addresses))
        self._secret = _given_secret(secret) if secret_file is None else read_secret(secret_file)
        self._name = name
        self._grpc_only = grpc_only or tls_ca is not None
        self._authority = None if tls_ca is None else read_file(tls_ca, "certificate")
        self._connect_timeout_s = connect_timeout_s

    def __directories__(self, force_tcp: bool) -> list[FeederDirectory]:
        # gRPC loads only for those who use it.
        from gradwire.feed.client.service_directory import ServiceDirectory

        return [
            ServiceDirectory(
                endpoint,
                force_tcp,
                secret=self._secret,
                name=self._name,
                grpc_only=self._grpc_only,
                authority=self._authority,
                connect_timeout_s=self._connect_timeout_s,
            )
            for endpoint in self._endpoints
        ]


def _given_secret(secret: object) -> bytes:
    if not isinstance(secret, (str, bytes)):
        raise UsageError(
            f"a secret is text or bytes, not a {type(secret).__name__}; for a file, use secret_file"
        )
    return clean_secret(os.fsencode(secret), "secret=")
