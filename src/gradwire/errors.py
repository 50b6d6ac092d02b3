"""The exceptions that all parts share. A message names the role, rank, operation and remedy."""


class Error(Exception):
    """Base of every error that gradwire raises."""


class UsageError(Error, ValueError):
    """A call or a setting is wrong. Nothing was sent or changed, and the job stays usable."""


class MismatchError(Error):
    """Ranks disagree, and every rank gets this error. The job stays usable, except after a deadlock."""


class PeerError(Error):
    """Another process of the job died, left or cannot be reached.

    This is a consequence, never a first cause: the launcher reports what happened to the peer.
    """


class DeadlineError(Error, TimeoutError):
    """A wait ran past its deadline."""


class ProtocolError(Error):
    """A peer sent something malformed, oversized or from another generation or version."""


class AuthenticationError(ProtocolError):
    """A peer did not prove that it holds the job's secret."""
