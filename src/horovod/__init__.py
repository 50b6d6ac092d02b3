"""Horovod's PyTorch API on gradwire."""
