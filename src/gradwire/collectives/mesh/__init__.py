"""The connections among the workers of a group, for short messages and for noticing a lost peer."""
