"""AWS's protocol: `server` runs in `gradwire feed serve --aws`, and `reader` in a worker."""
