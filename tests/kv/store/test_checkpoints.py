"""Optimizer state files, and the store's part in `gw.State`."""

from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.runtime.participant import participants_of
from gradwire.storage.shards import ShardFile
from gradwire.storage.tensor_file import checksum
from tests.kv.conftest import LAYOUTS, pool_of
from tests.kv.helpers import seeded, splitting_at

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Run:
    """Every kind of key. All samples are rank 0's, so that any number of workers gives the same bits."""

    def __init__(self, name="dist_sync", seed=0, max_bytes=None):
        self.store = gw.kv.create(name)
        self.optimizer = gw.kv.optimizer("adam", learning_rate=0.1)
        self.store.set_optimizer(self.optimizer)
        with splitting_at(10):
            self.store.init(
                ["small", "flat", 3], [seeded(seed, 2), seeded(seed, 3, 5, 2), seeded(seed, 7, 3)]
            )
            self.fixed = gw.kv.Embedding(11, 2, self.store, seed=seed)
        centered = gw.kv.optimizer("rmsprop", centered=True)
        self.growing = gw.kv.Embedding(
            None, 3, self.store, seed=seed, optimizer=centered, max_bytes=max_bytes
        )

    def train(self, steps):
        share = float(self.store.rank == 0)
        for step in steps:
            for key, weight in zip(["small", "flat", 3], self.store.pull(["small", "flat", 3]), strict=True):
                self.store.push(key, share * (weight + seeded(step, weight.shape)))
            ids = torch.tensor([step, 10, 2 * step])
            (share * (self.fixed(ids).square().sum() + self.growing(-(ids**9)).square().sum())).backward()
        tables = [table.to_embedding().weight.detach() for table in (self.fixed, self.growing)]
        return [*self.store.pull(["small", "flat", 3]), *tables, self.growing.ids()]


def undisturbed():
    run = Run("local")
    run.train(range(2))
    run.optimizer.learning_rate = 0.03
    return run.train(range(2, 5))


def assert_equal(results, expected):
    assert all(torch.equal(one, other) for one, other in zip(results, expected, strict=True))


def save(folder, name="dist_sync", background=False):
    run = Run(name)
    run.train(range(2))
    run.optimizer.learning_rate = 0.03
    state = gw.State(store=run.store, tables=nn.ModuleList([run.fixed, run.growing]))
    state.save(folder, background=background)
    results = run.train(range(2, 5))
    state.wait()
    return results


def resume(folder, name="dist_sync", **options):
    run = Run(name, seed=1, **options)
    run.train([5])  # rows that the checkpoint lacks
    assert gw.State(store=run.store, tables=nn.ModuleList([run.fixed, run.growing])).load(folder)
    return run.train(range(2, 5))


@pytest.mark.parametrize(
    ("saver", "background"),
    [("one server", False), ("three servers over tcp", True), ("shards in three workers", True)],
)
def test_shards_write_their_own_files_and_any_layout_resumes_exactly(saver, background, tmp_path):
    expected = undisturbed()
    assert_equal(pool_of(saver).run(save, tmp_path, background=background)[0], expected)
    assert len(list(tmp_path.rglob("*.shard-*.safetensors"))) == (1 if saver == "one server" else 3)
    assert_equal(resume(tmp_path), expected)
    for layout in LAYOUTS:
        for results in pool_of(layout).run(resume, tmp_path):
            assert_equal(results, expected)


def test_a_one_process_store_resumes_exactly(tmp_path):
    assert_equal(save(tmp_path, "local", background=True), resume(tmp_path, "local"))
    with pytest.raises(gw.UsageError, match="one-process and dist"):
        resume(tmp_path)


def test_a_checkpoint_that_does_not_fit_or_is_damaged_changes_nothing(pool, tmp_path):
    def refused(error, message, prepare=lambda run: None, **options):
        run = Run(seed=1, **options)
        prepare(run)
        before = run.train([])
        with pytest.raises(error, match=message):
            gw.State(store=run.store, tables=nn.ModuleList([run.fixed, run.growing])).load(tmp_path)
        assert_equal(run.train([]), before)

    save(tmp_path)
    pool.run(
        refused,
        gw.UsageError,
        "'more' is not in the checkpoint",
        lambda r: r.store.init("more", torch.ones(1)),
    )
    pool.run(refused, gw.UsageError, "'embedding1' is full", max_bytes=150)
    (shard,) = tmp_path.rglob("*.shard-0.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    pool.run(refused, gw.storage.DamagedError, shard.name)


def train_network(steps, options, save=None, load=None):
    torch.manual_seed(bool(load))
    model = nn.Sequential(
        nn.Linear(3, 4), nn.Linear(4, 1).to(torch.bfloat16 if "compression_params" in options else None)
    )
    trainer = gw.kv.Trainer(model, "adam", {"learning_rate": 0.1}, **options)
    if load:
        load(model, trainer)
    for step in steps:
        model[1](model[0](seeded(step + gw.rank(), 5, 3)).to(model[1].weight.dtype)).square().sum().backward()
        trainer.step(5)
        if step == 1:
            trainer.set_learning_rate(0.02)
            save(model, trainer)
    return list(model.state_dict().values())


TRAINERS = [
    {"kvstore": "dist_sync"},
    {"kvstore": "dist_sync", "update_on_kvstore": False},
    {"kvstore": "horovod"},
]
COMPRESSED = [options | {"compression_params": {"type": "2bit"}} for options in TRAINERS[:2]]


@pytest.mark.parametrize("options", [*TRAINERS, *COMPRESSED])
def test_a_trainer_in_a_state_resumes_exactly(pool, options, tmp_path):
    def work():
        whole = train_network(
            range(5), options, save=lambda m, t: gw.State(model=m, trainer=t).save(tmp_path)
        )
        resumed = train_network(
            range(2, 5), options, load=lambda m, t: gw.State(model=m, trainer=t).load(tmp_path)
        )
        assert_equal(resumed, whole)

    pool.run(work)


@pytest.mark.parametrize("options", TRAINERS)
def test_save_states_resumes_exactly(pool, options, tmp_path):
    def save(model, trainer):
        if gw.rank() == 0:
            torch.save(model.state_dict(), tmp_path / "weights")
            trainer.save_states(tmp_path / "states")

    def load(model, trainer):
        trainer.load_states(tmp_path / "states")
        model.load_state_dict(torch.load(tmp_path / "weights"))

    whole = pool.run(train_network, range(5), options, save=save)
    for resumed in pool.run(train_network, range(2, 5), options, load=load):
        assert_equal(resumed, whole[0])


def adam_on_servers(weight, steps, load=None, save=None):
    store = gw.kv.create("dist_sync")
    store.set_optimizer(gw.kv.optimizer("adam", learning_rate=1 if load else 0.1))
    with splitting_at(10):
        store.init(["matrix", "flat"], [weight, weight.flatten()])
    if load:
        store.load_optimizer_states(load)
    for step in steps:
        gradient = seeded(step, 7, 3) * (store.rank == 0)
        store.push(["matrix", "flat"], [gradient, gradient.flatten()])
    if save:
        store.save_optimizer_states(save, dump_optimizer=True)
    assert torch.equal(store.pull("matrix").flatten(), store.pull("flat"))
    return store.pull("matrix")


def test_adams_state_saved_on_servers_resumes_on_others(any_pool, tmp_path):
    path = tmp_path / "adam"
    halfway = any_pool.run(adam_on_servers, torch.ones(7, 3), range(2), save=path)[0]
    for weight in pool_of("three servers over tcp").run(adam_on_servers, halfway, range(2, 5), load=path):
        assert torch.equal(weight, adam_on_servers(torch.ones(7, 3), range(5)))


def test_a_growing_tables_states_follow_their_ids(any_pool, tmp_path):
    def work():
        run = Run()
        run.train(range(2))
        run.store.save_optimizer_states(tmp_path / f"states{gw.rank()}")
        run.optimizer.learning_rate = 0.03
        run.store.barrier()
        run.store.client.reset_states((key, None, 0) for key in run.store.client.placements)
        run.store.barrier()
        run.store.load_optimizer_states(tmp_path / "states0")
        return run.train(range(2, 5))

    assert_equal(any_pool.run(work)[0], undisturbed())


def test_state_files_that_do_not_fit_are_refused(tmp_path):
    store = gw.kv.create()
    store.init(["matrix", "flat"], [torch.zeros(7, 3), torch.zeros(2)])
    store.set_optimizer(gw.kv.optimizer("sgd"))
    with pytest.raises(gw.UsageError, match="are adam's, but the optimizer is sgd"):
        store.load_optimizer_states(FIXTURES / "optimizer-states-v1.safetensors")
    store.set_optimizer(gw.kv.optimizer("adam"))
    with pytest.raises(gw.UsageError, match=r"'flat' was saved as float32 of shape \(21,\)"):
        store.load_optimizer_states(FIXTURES / "optimizer-states-v1.safetensors")
    data = (FIXTURES / "optimizer-states-v1.safetensors").read_bytes()
    (tmp_path / "newer").write_bytes(data.replace(b'"version":"1"', b'"version":"9"'))
    with pytest.raises(gw.UsageError, match="version 9"):
        store.load_optimizer_states(tmp_path / "newer")
    (tmp_path / "short").write_bytes(data[:-5])
    with pytest.raises(gw.storage.DamagedError, match="short"):
        store.load_optimizer_states(tmp_path / "short")


def test_the_first_version_of_the_state_file_still_loads():
    halfway = adam_on_servers(torch.ones(7, 3), range(2))
    resumed = adam_on_servers(halfway, range(2, 5), load=FIXTURES / "optimizer-states-v1.safetensors")
    torch.testing.assert_close(resumed, adam_on_servers(torch.ones(7, 3), range(5)))


def test_the_first_version_of_the_shard_files_still_loads():
    """Three shards wrote them, after `Run().train(range(2))`."""
    paths = sorted(FIXTURES.glob("v1.shard-*.safetensors"))
    files = [ShardFile(str(path), path.stat().st_size, checksum(path.read_bytes())) for path in paths]
    run = Run(seed=1)
    (checkpoint,) = participants_of(run.store)
    checkpoint.check_shards(files)
    checkpoint.load_shards(files)
    run.optimizer.learning_rate = 0.03
    torch.testing.assert_close(run.train(range(2, 5)), undisturbed())
