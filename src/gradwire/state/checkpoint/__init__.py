"""Checkpoints. Runs in workers. `docs/formats.md` specifies the format.

`codec` turns captured parts into JSON and tensors; `folder` and `manifest` own a folder of checkpoints;
`writers` chooses who writes each tensor, and `slices` who reads each slice; `saving` and `loading` lead all
workers through these steps together; `answers` tells a new worker what the others' loads returned.
"""
