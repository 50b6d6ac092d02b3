"""What every part of one process shares: its context, its threads and its way of waiting.

Importing this package needs no torch. Only `torch_compat` does.
"""
