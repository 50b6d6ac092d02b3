"""The first release's module names, which files written by `torch.save` hold. Only pickle imports this."""
