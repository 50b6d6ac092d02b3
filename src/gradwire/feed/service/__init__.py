"""A pool of feeders behind gRPC. Runs in `gradwire feed serve`."""
