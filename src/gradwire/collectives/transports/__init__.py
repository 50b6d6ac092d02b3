"""Ways to move tensors among ranks. `base.Transport` is the whole contract, and `routes` chooses one."""
