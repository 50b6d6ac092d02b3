import dataclasses
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gradwire.errors import ProtocolError
from gradwire.feed.batch.codec import decode, encode
from gradwire.feed.protocol.pickled_source import pickle_source, unpickle_source
from tests.feed.datasets import Pair
from tests.feed.helpers import plain

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex64]


def sent(batch, sender=None, receiver=None):
    encoded = encode(batch, sender)
    return decode(encoded.outline, np.concatenate([np.empty(0, np.uint8), *encoded.buffers]), receiver)


@st.composite
def tensors(draw):
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
    tensor = torch.arange(int(np.prod(shape))).reshape(shape).to(draw(st.sampled_from(DTYPES)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


leaves = st.one_of(
    tensors(),
    arrays.arrays(
        st.sampled_from([">i4", "u1", "?", "U3", "S2"]), arrays.array_shapes(min_dims=0, min_side=0)
    ),
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary(),
    st.text(st.characters()),
    st.sampled_from([2**70, -(2**70), 1 + 2j, np.float32(1.5), np.int8(-3), np.str_("é"), "\udc80"]),
)
nests = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.text(max_size=2) | st.integers() | st.tuples(st.integers()), inner, max_size=3),
    ),
    max_leaves=8,
)


@given(nests, st.sampled_from([None, []]))
def test_a_nest_arrives_as_it_was(nest, classes):
    assert plain(sent(nest, classes, classes)) == plain(nest)


def test_tensors_keep_their_layout_and_lose_their_graph():
    images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    conjugate = torch.tensor([1 + 2j]).conj()
    arrived = sent([images, images.clone().requires_grad_() * 2, conjugate, torch.ones(1).expand(3, 2)])
    assert arrived[0].stride() == images.stride() and torch.equal(arrived[0], images)
    assert not arrived[1].requires_grad and torch.equal(arrived[1], images * 2)
    assert arrived[2].item() == 1 - 2j and arrived[3].tolist() == [[1, 1]] * 3


def test_kept_labels_do_not_keep_their_images():
    encoded = encode([np.zeros(10_000), np.arange(4)], None)
    block = np.concatenate(encoded.buffers)
    images, labels = decode(encoded.outline, block, None)
    assert np.shares_memory(images, block) and not np.shares_memory(labels, block)


def test_a_job_keeps_the_scripts_own_classes():
    @dataclasses.dataclass
    class Batch:
        dense: torch.Tensor
        sparse: torch.Tensor

    pickled = pickle_source([], lambda samples: Batch(torch.ones(2), torch.eye(2).to_sparse()))
    _, collate_fn, classes = unpickle_source(memoryview(pickled.data))
    assert type(collate_fn([])) is not Batch
    batch = sent(collate_fn([]), classes, pickled.classes)
    assert type(batch) is Batch and batch.dense.tolist() == [1, 1]
    assert torch.equal(batch.sparse.to_dense(), torch.eye(2))


def test_a_service_sends_built_in_containers_or_says_why_not():
    assert sent(OrderedDict(a=np.array(["x", None], object)))["a"].tolist() == ["x", None]
    with pytest.raises(TypeError, match="cannot send a object"):
        encode([object()], None)


def test_a_pickle_from_a_service_is_refused():
    with pytest.raises(ProtocolError, match="pickle"):
        sent(range(3), [], None)
