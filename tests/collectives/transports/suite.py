"""What every transport must do. A test class inherits this, and says how to launch its workers.

Every rank can make every rank's input from a seed, so each checks its result against plain torch.
"""

import random

import pytest
import torch
from torch.testing import assert_close

import gradwire as gw
from gradwire.collectives import world

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
RARE = [
    torch.bool,
    torch.complex64,
    torch.complex128,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.float8_e4m3fn,
]
REFERENCES = {
    "sum": torch.sum,
    "mean": torch.mean,
    "min": torch.amin,
    "max": torch.amax,
    "product": torch.prod,
}
# Below and above each size at which a transport changes its method.
LENGTHS = [0, 1, 7, 20_001, 300_007]


def small_numbers(rank, shape, dtype):
    """Whole numbers whose sums and products are exact in every dtype."""
    generator = torch.Generator().manual_seed(rank)
    low = -2 if dtype.is_signed else 0
    values = torch.randint(low, 2 if dtype is torch.bool else 3, shape, generator=generator)
    return (values * (1 + 1j) if dtype.is_complex else values).to(dtype)


def everyones(shape, dtype=torch.float32):
    return [small_numbers(rank, shape, dtype) for rank in range(gw.size())]


def reduced(parts, op):
    dtype = parts[0].dtype
    wide = torch.stack([part.to(torch.complex128 if dtype.is_complex else torch.float64) for part in parts])
    return REFERENCES[op](wide, 0).to(dtype)


def assert_same(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if result.dtype.itemsize == 1 or result.dtype in RARE[3:]:
        result, expected = result.double(), expected.double()
    assert_close(result.cpu(), expected.cpu())


class TransportSuite:
    device = "cpu"
    transport_name: str

    def run(self, pool, check):
        kind = self.device

        def on_device():
            with torch.device("cpu"):
                return check(lambda tensor: tensor.to(gw.device() if kind == "cuda" else "cpu", copy=True))

        return pool.run(on_device)

    def test_the_expected_transport_is_chosen(self, pool):
        def check(put):
            gw.allreduce(put(torch.ones(1)))
            return world.current().announced

        for announced in self.run(pool, check):
            assert f"{self.device.upper()} tensors travel over {self.transport_name}" in announced

    @pytest.mark.parametrize("op", REFERENCES)
    def test_reductions_of_every_dtype(self, pool, op):
        def check(put):
            for dtype in FLOATS + INTEGERS + RARE:
                if (dtype is torch.bool and op == "mean") or (dtype.is_complex and op in ("min", "max")):
                    with pytest.raises(gw.UsageError):
                        gw.allreduce(put(torch.ones(1, dtype=dtype)), op)
                    continue
                for length in (
                    LENGTHS if dtype in (torch.float32, torch.bfloat16, torch.int16) else LENGTHS[:4]
                ):
                    parts = everyones((length,), dtype)
                    mine, expected = put(parts[gw.rank()]), reduced(parts, op)
                    assert_same(gw.allreduce(mine, op), expected)
                    assert_same(gw.reducescatter(mine, op), expected.tensor_split(gw.size())[gw.rank()])
                    assert_same(mine, parts[gw.rank()])
                    assert gw.allreduce_(mine, op) is mine
                    assert_same(mine, expected)

        self.run(pool, check)

    def test_all_ranks_and_reruns_get_the_same_bits(self, pool):
        def check(put):
            torch.manual_seed(gw.rank())
            return [gw.allreduce(put(torch.randn(length))).cpu() for length in LENGTHS]

        first, *others = self.run(pool, check) + self.run(pool, check)
        assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))

    def test_extreme_values(self, pool):
        def check(put):
            for length in (1, 50_000):
                large = torch.full((length,), 60_000.0, dtype=torch.float16)
                assert_close(gw.allreduce(put(large)).cpu(), large, rtol=2e-3, atol=0)
                for dtype in (torch.int8, torch.int64, torch.uint64):
                    limits = torch.iinfo(dtype)
                    whole = torch.tensor([limits.min, limits.max] * length, dtype=dtype)
                    assert torch.equal(gw.allreduce(put(whole)).cpu(), whole)
                for op in ("min", "max", "sum"):
                    poisoned = torch.full((length,), torch.nan if gw.rank() == 1 else 1.0)
                    assert gw.allreduce(put(poisoned), op).isnan().all()

        self.run(pool, check)

    def test_small_tensors_count_as_moved(self, pool):
        def check(put):
            from gradwire.trace.meter import meter  # the worker's own, not a pickled copy

            moved = []
            for collective in (gw.allreduce, gw.reducescatter, gw.allgather):
                before = meter.moved_bytes
                collective(put(torch.ones(12)))
                moved.append(meter.moved_bytes - before)
            return moved

        assert min(self.run(pool, check)[-1]) >= 24

    def test_any_layout(self, pool):
        forms = {
            "transposed": lambda t: t.transpose(0, 3),
            "strided": lambda t: t[::2, :, 1:],
            "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
            "0-d": lambda t: t[1, 1, 1, 1],
            "one strided element": lambda t: t[:1, 0, 0, 0],
            "empty": lambda t: t[:, :0],
            "conjugate": lambda t: (t * (1 + 2j)).conj(),
            "sparse": lambda t: t.to_sparse(2),
            "compressed rows": lambda t: t[0, 0].to_sparse_csr(),
            "blocks": lambda t: t[0, 0].to_sparse_bsr((2, 3)),
        }

        def check(put):
            for form in forms.values():
                parts = [form(part).to_dense() for part in everyones((4, 3, 4, 6))]

                def mine(form=form):
                    return form(put(small_numbers(gw.rank(), (4, 3, 4, 6), torch.float32)))

                for result, expected in [
                    (gw.allreduce(mine()), sum(parts) / len(parts)),
                    (gw.allreduce_(mine(), "product"), torch.stack(parts).prod(0)),
                    (gw.allreduce_(mine(), "sum"), sum(parts)),
                    (gw.broadcast(mine(), 1), parts[1]),
                    (gw.broadcast_(mine(), 1), parts[1]),
                    (gw.allgather(mine()), torch.cat(torch.atleast_1d(parts))),
                ]:
                    assert result.layout == mine().layout
                    assert_close(result.to_dense().cpu(), expected)
            mixed = put(torch.arange(6.0).view(2, 3))
            assert_same(gw.allreduce(mixed.t().contiguous().t() if gw.rank() else mixed), mixed)
            assert_same(gw.allreduce(put(torch.ones(1)).expand(5), "sum"), torch.full((5,), float(gw.size())))

        self.run(pool, check)

    def test_moves_of_random_shapes(self, pool):
        def check(put):
            rank, size, choose = gw.rank(), gw.size(), random.Random(0)
            for _ in range(25):
                dtype, tail = (
                    choose.choice(FLOATS + INTEGERS + RARE),
                    choose.choice([(), (3,), (0,), (2, 9001)]),
                )
                splits = [[choose.choice([0, 0, 1, 5]) for _ in range(size)] for _ in range(size)]
                parts = [small_numbers(r, (sum(splits[r]), *tail), dtype) for r in range(size)]
                assert_same(gw.allgather(put(parts[rank])), torch.cat(parts))

                received, counts = gw.alltoall(put(parts[rank]), splits[rank])
                assert counts == [row[rank] for row in splits]
                assert_same(received, torch.cat([parts[r].split(splits[r])[rank] for r in range(size)]))

                root, equal = choose.randrange(size), everyones((2 * size, *tail), dtype)
                assert_same(gw.broadcast_(put(equal[rank]), root), equal[root])
                assert_same(
                    gw.alltoall(put(equal[rank])), torch.cat([t[2 * rank : 2 * rank + 2] for t in equal])
                )

        self.run(pool, check)

    def test_objects(self, pool):
        def check(put):
            objects = [{"rank": rank, "text": "é" * 50_000 * rank} for rank in range(gw.size())]
            assert gw.allgather_object(objects[gw.rank()]) == objects
            assert gw.allgather_object_async(gw.rank()).wait() == list(range(gw.size()))
            assert gw.broadcast_object(objects[1] if gw.rank() == 1 else None, root=1) == objects[1]
            assert gw.broadcast_object_async(lambda rank=gw.rank(): rank).wait()() == 0  # noqa: B008
            assert gw.broadcast_object(gw.rank(), group=iter(range(gw.size()))) == 0
            with pytest.raises(gw.UsageError, match="worker 1 cannot pickle"):
                gw.allgather_object((x for x in ()) if gw.rank() == 1 else 0)

        self.run(pool, check)

    def test_named_futures_pair_in_any_order(self, pool):
        def check(put):
            names = list(range(1500))  # their headers fill more than one piece of a round
            random.Random(gw.rank()).shuffle(names)
            futures = {
                n: gw.allreduce_async(put(torch.full((1 + n % 5,), float(n))), "max", name=f"tensor {n}")
                for n in names
            }
            gw.barrier()
            assert all(future.wait().tolist() == [n] * (1 + n % 5) for n, future in futures.items())

        self.run(pool, check)

    def test_overlapping_groups_in_any_order(self, pool):
        def check(put):
            everyone = range(gw.size())
            teams = [[0, 1], [0, gw.size() - 1], list(everyone), list(everyone[1:])]
            groups = [group for group in map(gw.new_group, teams) if gw.rank() in group.ranks]
            random.Random(gw.rank()).shuffle(groups)
            mine = put(torch.full((30_000,), float(gw.rank())))
            futures = [gw.allreduce_async(mine, "sum", group=group) for group in groups]
            assert [future.wait()[-1].item() for future in futures] == [sum(group.ranks) for group in groups]
            if gw.rank():
                assert gw.broadcast(mine, everyone[-1], group=everyone[1:])[0].item() == everyone[-1]
            else:
                with pytest.raises(gw.UsageError, match="rank 0 is not among"):
                    gw.barrier(group=everyone[1:])

        self.run(pool, check)

    def test_a_mismatch_raises_everywhere_and_the_job_goes_on(self, pool):
        def check(put):
            odd, ones = gw.rank() == 1, put(torch.ones(2))
            for call, theirs in [
                (lambda: gw.allreduce(put(torch.ones(3)) if odd else ones), r"shape=\(3,\)"),
                (lambda: gw.allreduce(ones.double() if odd else ones, name="x"), "dtype=float64"),
                (lambda: gw.allreduce(ones, "max" if odd else "sum"), "op=max"),
                (lambda: gw.broadcast(ones, int(odd)), "root=1"),
                (lambda: gw.allgather(ones[None] if odd else ones), r"'any', 2"),
                (lambda: gw.barrier() if odd else gw.allreduce_async(ones).wait(), "barrier"),
            ]:
                with pytest.raises(gw.MismatchError, match=rf"rank 1 sent [^;]*{theirs}"):
                    call()
                assert gw.allreduce(ones, "sum")[0].item() == gw.size()

        self.run(pool, check)

    def test_adasum(self, pool):
        def pair(a, b):
            return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b

        def check(put):
            level = everyones((9001,), torch.float64)
            result = gw.allreduce(put(level[gw.rank()]), "adasum")
            while len(level) > 1:
                level = [
                    pair(*level[i : i + 2]) if i + 1 < len(level) else level[i]
                    for i in range(0, len(level), 2)
                ]
            assert_same(result, level[0])
            assert_same(gw.allreduce(put(torch.zeros(1)), "adasum"), torch.zeros(1))

        self.run(pool, check)
