"""A parameter server: `python -m gradwire.kv.server`, as the launcher starts it. Never imports torch."""

import contextlib
import ctypes
import logging
import os
import resource

from gradwire import membership
from gradwire.errors import UsageError
from gradwire.job import Role, Settings, usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_memory() -> None:
    """glibc would return each step's scratch arrays to the kernel, and fault them in again at the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)


def main() -> None:
    settings = Settings.from_environment()
    if settings.role is not Role.SERVER:
        raise UsageError("a server belongs to a job: start it with `gradwire run --servers N script.py`")
    logging.basicConfig(level=settings.log_level, format="%(levelname)s %(message)s")
    with contextlib.suppress(ValueError, OSError):  # every connection on this host takes three descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _keep_freed_memory()
    member = membership.join(settings)

    from gradwire.kv.server.service import ShardService  # Numba is slow to import, and joining has a deadline
    from gradwire.kv.table.cores import use_cores

    share = os.environ.get("OMP_NUM_THREADS", "")  # the launcher's for this process, or the user's
    use_cores(int(share) if share.isdecimal() else usable_cores())
    service = ShardService(member)
    member.ended.wait()
    service.close()


if __name__ == "__main__":
    main()
