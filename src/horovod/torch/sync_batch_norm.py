"""`hvd.SyncBatchNorm`."""

import gradwire
from gradwire.collectives import Communicator
from horovod.common import session


class SyncBatchNorm(gradwire.SyncBatchNorm):
    """Batch norm over all ranks' samples, on CPUs and GPUs. Batches may differ in size.

    In training every rank must run it, forward and backward. Weight and bias gradients stay local, for the
    optimizer to reduce.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _resolve_group(self) -> Communicator:
        """Looked up at each use: a model may be built before `init`, and outlive a `shutdown`."""
        return session.current().default_group if self._group is None else super()._resolve_group()
