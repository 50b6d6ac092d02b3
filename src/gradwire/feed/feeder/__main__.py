"""A job's feeder. The launcher starts it as `python -m gradwire.feed.feeder`."""

import logging

from gradwire import membership
from gradwire.errors import PeerError
from gradwire.feed.feeder.catalog import JobCatalog
from gradwire.feed.feeder.server import FeederOptions
from gradwire.feed.feeder.supervisor import supervise
from gradwire.job import Settings


def main() -> None:
    """Makes batches for the job's workers, and returns when the job is over."""
    member = membership.join(Settings.from_environment())
    settings = member.settings
    logging.getLogger("gradwire").setLevel(settings.log_level)
    options = FeederOptions(JobCatalog(), settings.bind_address, settings.secret)
    try:
        supervise(
            [settings.label],
            options,
            lambda _, info: member.describe(info),
            member.ended.is_set,
            settings.evict_after_s,
            settings.stall_timeout_s,
        )
    except PeerError:
        if not member.ended.is_set():
            raise


if __name__ == "__main__":
    main()
