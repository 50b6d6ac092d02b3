"""What workers, feeders and services must agree on. Runs at both ends of each connection."""
