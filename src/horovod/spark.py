"""Not provided: importing this says what is."""

from horovod.common.exceptions import unsupported

raise unsupported(__name__)
