"""Recovery inside a running job. `docs/elastic.md` says what scripts can rely on.

`contents` captures and restores one worker's share of a commit, and `copies` holds it in memory; `commits`
makes a commit whole on all workers; `recovery` takes a new generation back to one; `loop` is `gw.elastic`.
"""
