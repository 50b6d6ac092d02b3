"""What a reader (a worker's feed) and a feeder say to each other over the wire.

    reader                                        feeder
    OPEN, source, reader id, shared memory?  ->
                                             <-   WANTED             (a job's feeder that lacks the source)
    SOURCE + the pickle                      ->
                                             <-   OPENED, size, offers  |  FAILED
    MAKE, [(ticket, task, suspect)],
          segments returned, spares to keep  ->
                                             <-   [answers], segments dropped + buffers + new descriptors

An answer is (BATCH, ticket, outline, bytes, segment or None) or (FAILED, ticket, message, sample).

The offers are SET_EPOCH if the dataset has that method, and {FINGERPRINT: number} if it has one. Only after
SET_EPOCH does a task carry `tells_epoch`, which a service of the first release would not understand. A reader
whose tasks carry a sampler's indices opens with VERSION_WITH_INDICES, which such a service refuses.

A feeder answers in the order asked. It remembers nothing about an epoch, and a task names its batch
completely, so a reader may ask any feeder for any batch, as often as it likes.
"""

from typing import NamedTuple

from gradwire.wire import Endpoint, Limits

VERSION, VERSION_WITH_INDICES = 1, 2

OPEN, WANTED, SOURCE, OPENED = "open", "wanted", "source", "opened"
MAKE, BATCH, FAILED = "make", "batch", "failed"
SET_EPOCH, FINGERPRINT = "set_epoch", "fingerprint"

MAX_UNANSWERED = 16
# A frame takes no further answer once it has this many, or this many bytes.
MAX_GROUP = 4
GROUP_BYTES = 768 << 10
MAX_BATCH_BYTES = 16 << 30
MAX_OUTLINE_BYTES = 1 << 30
MAX_BUFFERS = 1 << 20
MAX_SAMPLED_SHARE = 1 << 20  # samples whose indices one task may carry

READER_LIMITS = Limits(
    *(limit + 2 * GROUP_BYTES for limit in (MAX_OUTLINE_BYTES, MAX_BUFFERS, MAX_BATCH_BYTES))
)
_REQUEST_BYTES = (1 << 16) + MAX_UNANSWERED * 8 * MAX_SAMPLED_SHARE
JOB_FEEDER_LIMITS = Limits(header_bytes=_REQUEST_BYTES, payload_count=1, payload_bytes=1 << 40)
SERVICE_FEEDER_LIMITS = Limits(header_bytes=_REQUEST_BYTES, payload_count=0, payload_bytes=0)


class FeederCrash(NamedTuple):
    """A feeder's process died, and this is what it was working on."""

    pid: int
    how: str
    reader: int
    ticket: int
    sample: int


class FeederInfo(NamedTuple):
    """Where a feeder listens now, and its latest crashes."""

    endpoint: Endpoint
    crashes: tuple[FeederCrash, ...] = ()

    @classmethod
    def from_plain(cls, plain: list) -> "FeederInfo":
        endpoint, crashes = plain
        return cls(Endpoint(*endpoint), tuple(FeederCrash(*crash) for crash in crashes))
