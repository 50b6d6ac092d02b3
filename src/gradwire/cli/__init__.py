"""The commands. Each runs in the user's shell, but for `measure`, which the workers of `bench` run."""
