"""What `horovod.torch` builds on: the session, process sets and exceptions. Workers run it."""
