"""Readers for the examples' data sets. `delimited` takes files as people have them; the rest build on it."""
