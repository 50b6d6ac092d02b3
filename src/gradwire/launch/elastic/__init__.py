"""What the launcher does about a loss, or a change of hosts."""
