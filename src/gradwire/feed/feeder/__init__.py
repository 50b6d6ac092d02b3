"""Makes batches for whoever asks. Runs in the feeders of a job or of a service."""
