"""Recovery inside a running job. Runs in workers. `docs/elastic.md` says what scripts can rely on.

`contents` captures and restores one worker's share of a commit; `commits` makes a commit whole on all
workers; `recovery` takes a new generation back to one; `loop` is `gw.elastic`.
"""
