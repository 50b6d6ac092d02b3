"""Readers for the examples' data, on `files` and `delimited`, which take files as people have them."""
