import torch

from gradwire.feed.protocol.pickled_source import pickle_source, unpickle_source


def test_equal_sources_have_one_digest():
    def build(value):
        class Source:
            data = torch.full((3,), value)

        return pickle_source(Source(), None).digest

    assert build(1.0) == build(1.0) != build(2.0)


def test_a_scripts_code_keeps_its_file_name_for_tracebacks():
    source, _, _ = unpickle_source(memoryview(pickle_source(lambda: None, None).data))
    assert source.__code__.co_filename == __file__
