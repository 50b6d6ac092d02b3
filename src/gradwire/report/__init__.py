"""`gradwire report` turns a run's records into a page and a trace. `page` and `plots` need plotly."""
