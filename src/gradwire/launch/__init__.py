"""Start, watch and stop a job's processes. Runs in the launcher, but for `agent` and `function_worker`.

`supervisor.run_job` runs a `spec.JobSpec`. It talks `protocol` to one agent on each host, over a link that
one of `clusters` opens. Nothing here needs torch. This file imports nothing, so that agents start quickly.
"""
