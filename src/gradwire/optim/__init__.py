"""Training on top of the collectives: the optimizer wrapper, batch norm, state and checkpoints."""
