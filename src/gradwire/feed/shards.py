"""The first release's name for this module, which pickles hold. Only pickle imports it."""

from gradwire.feed.sources.shards import Shards as Shards
