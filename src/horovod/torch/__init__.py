"""`import horovod.torch as hvd`. Workers run it."""

from horovod.torch import elastic as elastic
from horovod.torch.compression import Compression as Compression
from horovod.torch.functions import allgather_object as allgather_object
from horovod.torch.functions import broadcast_object as broadcast_object
from horovod.torch.functions import broadcast_optimizer_state as broadcast_optimizer_state
from horovod.torch.functions import broadcast_parameters as broadcast_parameters
from horovod.torch.mpi_ops import *  # noqa: F403
from horovod.torch.optimizer import DistributedOptimizer as DistributedOptimizer
from horovod.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm

del is_homogeneous  # noqa: F821 (Horovod has it in mpi_ops only)
