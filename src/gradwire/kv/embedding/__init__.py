"""Embedding tables as a worker sees them."""
