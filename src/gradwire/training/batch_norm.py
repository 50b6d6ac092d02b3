from gradwire.optim.batch_norm import SyncBatchNorm as SyncBatchNorm
