"""`gw.State`, with its checkpoints and its recovery inside a running job. Runs in workers.

`parts` turns a State's objects into participants, which is all that `checkpoint` and `elastic` know of them.
`dtensors` says which elements of a DTensor a worker holds, and `frozen` which weights need not be stored.
`gradients` is what a save in the middle of an accumulation adds.
"""
