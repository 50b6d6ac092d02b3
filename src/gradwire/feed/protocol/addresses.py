"""`host:port`, with brackets around an IPv6 host."""

from urllib.parse import urlsplit

from gradwire.errors import UsageError
from gradwire.wire import Endpoint

SERVICE_PORT = 6100
AWS_PORT = 6000
AWS_STOP_PORT = 16000


def parse_address(address: str, default_port: int) -> Endpoint:
    try:
        parts = urlsplit(f"//{address}")
        if isinstance(address, str) and parts.hostname and parts.netloc == address and "@" not in address:
            return Endpoint(parts.hostname, default_port if parts.port is None else parts.port)
    except ValueError:
        pass
    raise UsageError(f"{address!r} is not an address: write host, host:port or [IPv6 address]:port")
