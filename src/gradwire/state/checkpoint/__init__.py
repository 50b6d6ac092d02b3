"""Checkpoints. `docs/checkpoints.md` specifies the format.

`parts` captures and restores objects and knows nothing of files; `codec` and `tensors` turn what it captures
into JSON and bytes; `catalog` and `manifest` own a folder of checkpoints; `saving` and `loading` lead all
workers through these steps together.
"""
