"""A parameter server: `python -m gradwire.kv.server`, as the launcher starts it. Never imports torch."""

import contextlib
import logging
import resource

from gradwire import membership
from gradwire.errors import UsageError
from gradwire.job import Role, Settings


def main() -> None:
    settings = Settings.from_environment()
    if settings.role is not Role.SERVER:
        raise UsageError("a server belongs to a job: start it with `gradwire run --servers N script.py`")
    logging.basicConfig(level=settings.log_level, format="%(levelname)s %(message)s")
    with contextlib.suppress(ValueError, OSError):  # every connection on this host takes three descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    member = membership.join(settings)

    from gradwire.kv.service import Service  # Numba is slow to import, and joining has a deadline

    service = Service(member)
    member.ended.wait()
    service.close()


if __name__ == "__main__":
    main()
