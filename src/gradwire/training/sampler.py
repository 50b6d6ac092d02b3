from gradwire.feed.client.sampler import Sampler as Sampler
