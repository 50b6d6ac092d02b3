"""Readers for the examples' data, on `files` and `table`, which take files as people have them."""
