"""Horovod's exceptions."""

from gradwire.errors import Error


class HorovodInternalError(Error, RuntimeError):
    """A collective failed: the ranks disagree about it, a peer is gone, or `init` has not been called."""


class HostsUpdatedInterrupt(RuntimeError):
    """The job's hosts have changed. `skip_sync` says that all remaining ranks already hold the same state."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """For scripts that catch it. Nothing here is compiled against torch, so it is never raised."""


def internal_error(error: Error) -> HorovodInternalError:
    """Raise it `from error`: the launcher follows causes to find the first failure of a job."""
    return HorovodInternalError(
        str(error).replace("`with optimizer.join():`", "hvd.join()").replace("gw.", "hvd.")
    )


def unsupported(module: str) -> ImportError:
    return ImportError(
        f"{module} is not supported. This `horovod` package is gradwire's, and provides PyTorch only: "
        "horovod.torch, horovod.run and horovodrun. For other frameworks, install Horovod itself in an "
        "environment of its own.",
        name=module,
    )
