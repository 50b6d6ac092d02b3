import io
import os

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

import gradwire as gw
from gradwire.feed.protocol.pickled_source import pickle_source, unpickle_source
from tests.feed.datasets import Numbers


def test_equal_sources_have_one_digest():
    def build(value):
        class Source:
            data = torch.full((3,), value)

        return pickle_source(Source(), None).digest

    assert build(1.0) == build(1.0) != build(2.0)


def test_a_scripts_code_keeps_its_file_name_for_tracebacks():
    source, _, _ = unpickle_source(memoryview(pickle_source(lambda: None, None).data))
    assert source.__code__.co_filename == __file__


def test_an_open_file_is_refused_wherever_it_is_held(tmp_path):
    (tmp_path / "lines.txt").write_text("café\n", encoding="utf-8")
    with open(tmp_path / "lines.txt", encoding="utf-8") as text, open(tmp_path / "lines.txt", "rb") as binary:
        for source, collate_fn in [([{"file": text}], None), ([binary], None), ([1], lambda _: text.read())]:
            with pytest.raises(gw.UsageError, match=r"open file .*lines\.txt.* pass a function"):
                pickle_source(source, collate_fn)
    pickle_source([io.StringIO("café"), io.BytesIO()], None)


class Scaled(Numbers):
    scale = 1

    def __getitem__(self, index):
        return {"value": torch.tensor([index * self.scale, torch.nan]), "noise": np.random.rand(2)}

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "scale"}


class Restless(Scaled):
    def __getitem__(self, index):
        return os.urandom(8)


def test_a_dataset_whose_pickle_leaves_out_what_samples_depend_on_is_refused():
    dataset = Scaled(4)
    pickle_source(dataset, None)
    pickle_source(Restless(4), None)
    dataset.scale = 2
    with pytest.raises(gw.UsageError, match=r"another sample 2\. Make Scaled pickle all"):
        pickle_source(Subset(dataset, range(4)), None)
