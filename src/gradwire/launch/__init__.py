"""Start, watch and stop a job's processes. Needs no torch.

`supervisor.run_job` runs a `spec.JobSpec`. On each host it talks to one `agent`, over a `links.Link`
that a `cluster.Cluster` opens. This file imports nothing, so that an agent starts quickly.
"""
