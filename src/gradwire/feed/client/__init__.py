"""`gw.Feed`, and how it finds feeders and fetches ahead from them. Runs in a worker."""
