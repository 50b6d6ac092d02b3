"""What a recovery does about a background save that the loss cut short. Every worker calls both functions.

The script has been told that the save was made, and may never make another. So it is made again where that
is faithful, and otherwise counts as lost, which `background` turns into a failure.
"""

import logging
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

from gradwire.collectives import world
from gradwire.collectives.objects import broadcast_object
from gradwire.errors import Error
from gradwire.state.checkpoint import background, manifest, saving
from gradwire.state.checkpoint.folder import History
from gradwire.storage.urls import locate
from gradwire.trace.meter import meter

logger = logging.getLogger("gradwire")


def share_outstanding(informant: int) -> None:
    """Gives all workers the view of one that was there."""
    unpublished, lost = background.outstanding()
    if unpublished is not None and world.rank() == informant:
        name, request = unpublished
        unpublished = unpublished._replace(request=request._replace(client=None))
        with suppress(Error):  # rank 0 may have published it, and died before it could say so
            if (locate(request.url, request.client) / name / manifest.MANIFEST).stat():
                unpublished = None
                lost.pop(request.url, None)
    own = (unpublished, lost) if world.rank() == informant else None
    background.set_outstanding(*broadcast_object(own, informant, name="gw.elastic"))


def make_good(
    named_parts: MutableMapping[str, Any], history: History, commit: int | None, step: int, cause: str
) -> None:
    """Once the State is back at that `commit`, or else at a checkpoint."""
    unpublished, lost = background.outstanding()
    if unpublished is None:
        return
    request = unpublished.request
    if request.commit is not None and (commit is None or commit < request.commit):
        background.set_outstanding(None, lost)  # the script will come to that save again
    # A later state serves as well in the folder that a rerun resumes from, but it is not the "best" one.
    elif request.is_committed and (commit == request.commit or history.resumes_from(request.url)):
        client = next((visit.client for visit in history.visits if visit.url == request.url), None)
        saving.save(named_parts, history, request._replace(client=client, steps=(step, meter.step)))
    else:
        lost[request.url] = (
            f"the background save to {request.url} is lost: {cause} while it was written, and no commit "
            "holds that state any more. Save to that folder again, or without background=True"
        )
        background.set_outstanding(None, lost)
        if world.rank() == 0:
            logger.warning("gradwire: %s.", lost[request.url])
