"""Turns a run's records into a page and a trace. Only `page` and `plots` need plotly."""
