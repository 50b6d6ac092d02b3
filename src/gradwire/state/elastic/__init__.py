"""Recovery inside a running job. Runs in workers. `docs/elastic.md` says what scripts can rely on.

`implicit` finds what torch keeps outside the State's parts; `contents` captures and restores one worker's
share of a commit; `commits` makes a commit whole on all workers; `recovery` takes a new generation back to
one; `saves` makes good a background save that a loss cut short; `loop` is `gw.elastic`.
"""
