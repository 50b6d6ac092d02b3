"""Whatever a State accepts comes back exactly, and the rest is refused when it is saved."""

import argparse
import enum
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradwire as gw
from gradwire.state.checkpoint import codec
from tests.state.checkpoint.support import assert_identical

KEYS = (
    st.none()
    | st.integers()
    | st.sampled_from(["$", "key", "tensor", "__metadata__"])
    | st.tuples(st.booleans())
)
NESTS = st.recursive(
    KEYS | st.floats() | st.binary() | st.text() | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def round_trip(folder, value, *, background=False):
    gw.State(value=value).save(folder, background=background)
    state = gw.State()
    assert state.load(folder)
    return state.value


@given(NESTS)
def test_nests_survive_strict_json(value):
    text = json.dumps(codec.Encoder("value").encode(value), allow_nan=False)
    assert repr(codec.decode(json.loads(text), take=None)) == repr(value)


def test_containers_and_scalars_keep_their_types(tmp_path):
    values = [
        *(
            OrderedDict(b=1, a=2),
            Counter({3: 2}),
            defaultdict(list, a=[1]),
            deque([1], maxlen=5),
            {1},
            frozenset(),
        ),
        *(Path("a/b"), torch.Size([2]), torch.bfloat16, torch.device("cpu"), "\udc80", 2**100, -0.0),
        *(np.float32(0.1), np.float64("inf"), np.uint64(2**64 - 1), np.bool_(True)),
    ]
    assert repr(round_trip(tmp_path, values)) == repr(values)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("background", [False, True])
def test_tensors_keep_their_bits_and_layout(tmp_path, background):
    grid = torch.randn(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    dtypes = "bool uint8 int8 int16 int32 int64 uint32 half bfloat16 double cfloat cdouble chalf float8_e5m2"
    tensors = {name: grid.abs().to(getattr(torch, name)) for name in [*dtypes.split(), "float8_e4m3fnuz"]}
    tensors |= {
        "channels_last": grid.contiguous(memory_format=torch.channels_last),
        "transposed": grid[0, 0].T,
        "one of a column": grid[0, 0, :1, 0],
        "expanded": grid[0, 0, 0].expand(3, 5),
        "conjugate": tensors["cfloat"].add(1j).conj(),
        "scalar": torch.tensor(1.5),
        "empty": torch.zeros(0, 3),
        "a.b": grid[0],
        "__metadata__": grid[1],
    }
    loaded = round_trip(tmp_path, tensors | {"a": {"b": grid}}, background=background)
    assert_identical(loaded.pop("a"), {"b": grid})
    assert list(loaded) == list(tensors)
    for name, tensor in tensors.items():
        assert loaded[name].dtype == tensor.dtype
        assert torch.equal(loaded[name].to(torch.cdouble), tensor.to(torch.cdouble)), name
    assert [loaded[name].stride() for name in ("channels_last", "transposed")] == [(60, 1, 15, 3), (1, 5)]
    assert grid.untyped_storage().resizable()


def test_arrays_and_sparse_tensors(tmp_path):
    arrays = [
        *(np.arange(6).reshape(2, 3)[:, ::-1], np.array(2.5), np.zeros((0, 2)), np.broadcast_to(1, 3)),
        *(np.array(["a", "bc"]), np.array([1, 2], ">i4"), np.array(["2020-01-01"], "M8[D]"), np.array([1j])),
    ]
    sparse = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True)
    loaded_arrays, loaded_sparse = round_trip(tmp_path, (arrays, sparse))
    for loaded, array in zip(loaded_arrays, arrays, strict=True):
        np.testing.assert_array_equal(loaded, array, strict=True)
    assert loaded_sparse._values().tolist() == [1, 2, 3] and loaded_sparse.to_dense().tolist() == [2, 0, 4, 0]


@pytest.mark.parametrize(
    "value",
    [
        argparse.Namespace(),
        enum.IntEnum("Mode", "A").A,
        namedtuple("Pair", "a")(1),
        np.array([{}]),
        nn.ReLU(),
        torch.empty(1, device="meta"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_need_a_pickle_is_refused_by_its_path(tmp_path, value):
    with pytest.raises(gw.UsageError, match=r"cannot save config\['a'\]\[0\]"):
        gw.State(config={"a": [value]}).save(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_value_that_contains_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(gw.UsageError, match="contains itself"):
        gw.State(loop=loop).save(tmp_path)


def test_tensors_and_parameters_are_refilled_in_place(tmp_path):
    one, two = torch.ones(2), torch.full((2,), 2.0)
    gw.State(a=one, b=two, nested={"w": [nn.Parameter(two)]}, grown=torch.ones(5), loss=one).save(tmp_path)
    zero, parameter = torch.zeros(2), nn.Parameter(torch.zeros(2))
    with torch.inference_mode():
        loss = torch.zeros(2)
    state = gw.State(a=zero, b=zero, nested={"w": [parameter]}, grown=torch.zeros(1), loss=loss)
    state.load(tmp_path)
    assert state.a is zero and state.nested["w"][0] is parameter
    assert_identical(
        [zero, state.b, parameter.data, state.grown, state.loss], [one, two, two, torch.ones(5), one]
    )


def test_generators_go_on_where_they_were(tmp_path):
    def make(seed):
        return gw.State(
            a=torch.Generator().manual_seed(seed),
            b=np.random.default_rng(seed),
            c=np.random.RandomState(seed),
            d=random.Random(seed),
        )

    def draw(state):
        return torch.rand(1, generator=state.a).item(), state.b.random(), state.c.rand(), state.d.random()

    saved, resumed = make(1), make(2)
    draw(saved)
    saved.save(tmp_path)
    resumed.load(tmp_path)
    assert draw(resumed) == draw(saved)
