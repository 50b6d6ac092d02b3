"""Sources that are files: finding, indexing and caching them, and one module for each format."""
