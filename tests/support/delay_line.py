"""A cable with a delay, for kernels that lack netem. Needs root.

    python delay_line.py SECONDS

It makes the devices `end0` and `end1`, and passes each one's frames to the other, that much later.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

_TUNSETIFF, _TAP_WITHOUT_PREFIX = 0x400454CA, 0x1002
# Large frames keep this relay's share of the cores small.
MTU = 65000


def main(delay_s):
    ends = [os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK) for _ in range(2)]
    for number, end in enumerate(ends):
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", b"end%d" % number, _TAP_WITHOUT_PREFIX))
    with contextlib.suppress(OSError):  # or busy cores would add a delay of their own
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    under_way = collections.deque()
    while True:
        timeout_s = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for end in select.select(ends, [], [], timeout_s)[0]:
            under_way.append((time.monotonic() + delay_s, ends[end == ends[0]], os.read(end, 1 << 16)))
        while under_way and under_way[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # that end is not up yet
                os.write(*under_way.popleft()[1:])


if __name__ == "__main__":
    main(float(sys.argv[1]))
