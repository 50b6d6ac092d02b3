"""Gluon's Trainer, on a worker."""
