"""Runs in workers: what reduces gradients and applies them, and batch norm over all ranks."""
