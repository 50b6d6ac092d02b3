import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.kv.client.values import Rows, divide_rows
from gradwire.kv.kernels import copies, rows, two_bit
from gradwire.kv.placement import KeyPlacement, KeySpec
from gradwire.kv.shared_memory import Arena

INT64 = st.integers(-(2**63), 2**63 - 1)


@given(st.lists(st.integers(0, 12), max_size=3), st.integers(1, 7))
def test_every_row_has_exactly_one_place(shape, shards):
    placement = KeyPlacement(KeySpec("k", tuple(shape), "float32", split=True), shards)
    owned = [placement.ids(part, 0, placement.count(part)) for part in range(shards)]
    assert sorted(np.concatenate(owned)) == list(range(placement.rows))
    assert max(map(len, owned)) - min(map(len, owned)) <= 1
    for part, positions in enumerate(placement.positions(np.arange(placement.rows))):
        assert positions.tolist() == owned[part].tolist()
        assert placement.slots(part, positions).tolist() == list(range(len(positions)))


@pytest.mark.parametrize("shards", [2, 3, 8])
@pytest.mark.parametrize(
    "ids",
    [np.unique(np.random.default_rng(0).zipf(1.1, 26_000) % 10**6), np.arange(0, 10**6, 48)],
    ids=["zipf", "strided"],
)
def test_skewed_ids_load_shards_evenly(ids, shards):
    loads = [len(own) for own in KeyPlacement(KeySpec.of("t", (10**6, 10), "float32"), shards).positions(ids)]
    assert max(loads) < 1.1 * len(ids) / shards


@given(st.lists(INT64 | st.integers(0, 5), max_size=60))
def test_distinct_keeps_the_order_of_first_appearance(ids):
    found, positions = rows.distinct(np.array(ids, np.int64))
    assert found.tolist() == list(dict.fromkeys(ids))
    assert found[positions].tolist() == ids


@given(st.lists(st.integers(0, 199), max_size=60), st.sampled_from([200, 10**9]))
def test_ascending_by_bitmap_and_by_sorting(ids, count):
    assert rows.ascending(np.array(ids, np.int64), count).tolist() == sorted(set(ids))
    found, positions = rows.distinct(np.array(ids, np.int64), count)
    assert len(found) == len(set(ids)) and found[positions].tolist() == ids


@given(st.lists(INT64 | st.integers(-1, 9), max_size=40), st.integers(1, 9))
def test_kernels_on_ids_equal_numpy(ids, parts):
    ids = np.array(ids, np.int64)
    assert rows.all_below(ids, parts) == ((ids >= 0) & (ids < parts)).all()
    starts, (blocks, positions, dealt) = np.zeros(parts + 2, np.int64), np.empty((3, len(ids)), np.int64)
    rows.find_blocks(ids, parts, blocks)
    assert np.array_equal(blocks, ids // parts)
    rows.deal(ids, starts, positions, dealt)
    owners = rows.owners(ids, parts)
    assert np.array_equal(positions, np.argsort(owners, kind="stable")) and np.array_equal(
        dealt, ids[positions]
    )
    assert np.array_equal(starts[:-1], np.searchsorted(owners[positions], range(parts + 1)))


@pytest.mark.parametrize("count", [3, 100_001])  # a batch kernel is compiled once for each
@pytest.mark.parametrize(("last", "is_finite"), [(3e38, True), (np.nan, False), (-np.inf, False)])
def test_all_finite_looks_at_every_value_and_not_at_their_sum(count, last, is_finite):
    values = np.full((count, 3), 3e38, np.float32)
    values[-1, -1] = last
    assert rows.all_finite(values) == is_finite


@given(st.lists(st.integers(0, 2), max_size=20))
def test_codes_survive_packing_four_to_a_byte(codes):
    packed, out = two_bit.pack(np.array(codes, np.uint8)), np.empty(len(codes), np.float32)
    two_bit.unpack(packed, two_bit.levels(0.5), out)
    assert (len(packed), out.tolist()) == (-(-len(codes) // 4), [(0, 0.5, -0.5)[code] for code in codes])


@given(st.lists(st.integers(-3, 40).filter(bool), max_size=40))
def test_an_arena_never_hands_out_a_byte_twice(actions):
    arena, taken = Arena(100), {}
    for action in actions:
        if action < 0 and taken:
            arena.free(offset := list(taken)[action % len(taken)])
            del taken[offset]
        elif action > 0 and (offset := arena.allocate(action)) is not None:
            assert offset not in taken
            taken[offset] = action
        used = [byte for start, size in taken.items() for byte in range(start, start + size)]
        assert len(set(used)) == len(used) and max(used, default=0) < 100


@given(st.lists(st.integers(0, 39), unique=True), st.integers(0, 70), st.sampled_from(["f4", "f8", "u1"]))
def test_rows_are_copied_as_indexing_would(slots, width, dtype):
    slots, matrix = np.array(slots, np.int64), np.arange(40 * width).astype(dtype).reshape(40, width)
    gathered = np.empty((len(slots), width), dtype)
    copies.gather(matrix, slots, gathered)
    assert np.array_equal(gathered, matrix[slots])
    scattered, expected = np.zeros_like(matrix), np.zeros_like(matrix)
    copies.scatter(scattered, slots, gathered)
    expected[slots] = gathered
    assert np.array_equal(scattered, expected)


@pytest.mark.parametrize("parts", [2, 3, 4, 7])
def test_rows_go_to_the_parts_that_checkpoints_expect(parts):
    def owner(row_id):
        x, rest = divmod(row_id % 2**64, parts)
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return (rest + (x ^ x >> 31)) % parts

    ids = np.array([*range(-20, 20), 2**63 - 1, -(2**63)])
    placement = KeyPlacement(KeySpec("table", (0, 1), "float32", True, 1 << 20, (0, 1.0)), parts)
    for part, (own, share) in enumerate(divide_rows(placement, Rows(ids, ids.reshape(-1, 1)))):
        assert (
            own.tolist() == share.gather().ravel().tolist() == [i for i in ids.tolist() if owner(i) == part]
        )
