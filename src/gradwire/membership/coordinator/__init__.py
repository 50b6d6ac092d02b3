"""The registry and its store. Runs in the launcher, or under another engine in a process of its own."""
