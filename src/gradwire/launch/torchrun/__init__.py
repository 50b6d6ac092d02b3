"""What a script that was written for torchrun needs on its host: torch's store, and a worker's start-up."""
