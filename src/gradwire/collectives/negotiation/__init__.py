"""Pairs the operations that the ranks of a group call, so that all run them in one order."""
