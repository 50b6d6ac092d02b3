"""The `torch.distributed` backend "gradwire", run by workers. It only translates onto `collectives`."""
