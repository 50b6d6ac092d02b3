"""A pool of feeders behind gRPC. Runs in `gradwire feed serve`."""

# The first release had `Service` in a module of this name, which pickles hold.
from gradwire.feed.client.service import Service as Service
