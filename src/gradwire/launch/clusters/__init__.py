"""Where a job runs, and how the launcher starts an agent on each of those hosts."""
