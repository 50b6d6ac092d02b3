"""Checkpoints of jobs with several workers, servers and feeders."""

import json
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire as gw
from gradwire.job.hosts import parse_hosts
from gradwire.state.checkpoint import background, saving
from gradwire.storage import tensor_file
from tests.state.checkpoint.support import assert_identical, flip_a_bit, folders, loaded_step, marked, seed
from tests.support.pool import Pool, WorkerDied, shared_pool

STEPS, SAVED_AT, GLOBAL_BATCH = 9, 3, 12


def samples(dtype):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(60, 5, generator=generator, dtype=dtype)
    return TensorDataset(
        features, torch.randint(40, (60,), generator=generator), features.sum(1, keepdim=True)
    )


class Dense(nn.Sequential):
    def __init__(self, *middle):
        super().__init__(nn.Linear(5, 300), *middle, nn.Tanh(), nn.Linear(300, 70), nn.Linear(70, 1))

    def forward(self, features, ids):
        return super().forward(features)


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = Dense()
        self.table = gw.kv.Embedding(None, 5, optimizer=gw.kv.optimizer("adagrad", learning_rate=0.1))

    def forward(self, features, ids):
        rows = self.table(ids)
        if (
            rows.requires_grad
        ):  # a store sums over workers, so this keeps the result independent of their number
            rows.register_hook(lambda gradient: gradient / gw.size())
        return self.dense(features + rows, ids)


MODELS = {
    "dense": lambda: Dense().double(),
    "noisy": lambda: Dense(nn.BatchNorm1d(300), nn.Dropout(0.3)).double(),
    "table": WithTable,
}


def run(kind, place, *, shard=False, resume=False):
    """Train to the end, saving on the way or else resuming, and return this worker's weights."""
    seed(gw.rank() + 100 * resume)
    model = MODELS[kind]()
    feed = gw.Feed(
        samples(next(model.parameters()).dtype), global_batch_size=GLOBAL_BATCH, shuffle=kind != "dense"
    )
    optimizer = gw.DistributedOptimizer(torch.optim.Adam(model.parameters()), model, shard=shard, feed=feed)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    state = gw.State(model=model, optimizer=optimizer, scheduler=scheduler, feed=feed, step=0)
    assert state.load(place) == resume and state.step == (SAVED_AT if resume else 0)
    while state.step < STEPS:
        for features, ids, targets in feed:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(features, ids), targets).backward()
            optimizer.step()
            scheduler.step()
            state.step += 1
            if state.step == SAVED_AT:
                state.save(place, background=True)
            if state.step == STEPS:
                break
    state.wait()
    feed.close()
    table = {"table": model.table.to_embedding().weight.data} if kind == "table" else {}
    return dict(model.state_dict()) | table


def plain_pytorch():
    seed(0)
    model = MODELS["dense"]()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    batches = 2 * list(torch.utils.data.DataLoader(samples(torch.float64), GLOBAL_BATCH))
    for features, ids, targets in batches[:STEPS]:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features, ids), targets).backward()
        optimizer.step()
        scheduler.step()
    return dict(model.state_dict())


def file_names(folder):
    return {os.path.basename(url) for url in gw.storage.list(folder)}


@pytest.mark.parametrize("shard", [False, True])
def test_each_worker_resumes_bit_for_bit_with_its_own_randomness_and_statistics(tmp_path, shard):
    pool = shared_pool(workers=2)
    undisturbed = pool.run(run, "noisy", tmp_path, shard=shard)
    assert not torch.equal(undisturbed[0]["1.running_mean"], undisturbed[1]["1.running_mean"])
    assert_identical(pool.run(run, "noisy", tmp_path, shard=shard, resume=True), undisturbed)


@pytest.mark.parametrize("saved_sharded", [False, True])
@pytest.mark.slow
def test_other_numbers_of_workers_match_one_process(tmp_path, saved_sharded):
    expected = plain_pytorch()
    shared_pool(workers=2).run(run, "dense", tmp_path, shard=saved_sharded)
    for shard in (False, True):
        results = shared_pool(workers=3).run(run, "dense", tmp_path, shard=shard, resume=True)
        results.append(run("dense", tmp_path, shard=shard, resume=True))
        torch.testing.assert_close(results, [expected] * 4, rtol=0, atol=1e-9)


@pytest.mark.parametrize("through", ["checkpoint", "state_dict"])
def test_a_fused_optimizer_takes_over_the_slices_of_channels_last_weights(tmp_path, through):
    def build(**options):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
        optimizer = gw.DistributedOptimizer(optimizer, model, **options)
        return gw.State(model=model, optimizer=optimizer)

    def step(state, number):
        torch.manual_seed(number)
        state.optimizer.zero_grad()
        state.model(torch.randn(2, 3, 3, 3)).square().mean().backward()
        state.optimizer.step()

    def check():
        sharded, whole = build(shard=True), build()
        step(sharded, 0)
        if through == "checkpoint":
            sharded.save(tmp_path)
            whole.load(tmp_path)
        else:
            sharded.optimizer.consolidate()
            whole.model.load_state_dict(sharded.model.state_dict())
            whole.optimizer.load_state_dict(sharded.optimizer.state_dict())
        for state in (sharded, whole):
            step(state, 1)
        torch.testing.assert_close(whole.model.state_dict(), sharded.model.state_dict())

    shared_pool(workers=2).run(check)


@pytest.mark.parametrize("saved_sharded", [False, True])
@pytest.mark.parametrize("shard", [False, True])
def test_an_optimizer_whose_parameters_changed_places_is_refused(tmp_path, saved_sharded, shard):
    def build(order, shard):
        state = marked(order)
        optimizer = torch.optim.Adam(list(state.model.parameters())[::order])
        state.optimizer = gw.DistributedOptimizer(optimizer, state.model, shard=shard)
        return state

    def check():
        saved, state = build(1, saved_sharded), build(-1, shard)
        saved.model(torch.ones(2)).sum().backward()
        saved.optimizer.step()
        saved.save(tmp_path)
        with pytest.raises(
            gw.UsageError, match=r"'optimizer' does not fit .*parameter 0 .*\(2, 2\), not \(2,\)"
        ):
            state.load(tmp_path)
        assert state.step == -1 and state.model.weight.unique().tolist() == [-1]

    shared_pool(workers=2).run(check)


def check_all_roles(pool, place):
    undisturbed = pool.run(run, "table", place, shard=True)
    assert {"store-0.shard-0.safetensors", "store-0.shard-1.safetensors"} < file_names(place)
    assert_identical(pool.run(run, "table", place, shard=True, resume=True), undisturbed)
    return undisturbed[0]


@pytest.mark.slow
def test_workers_servers_and_feeders_save_one_step_and_resume_at_any_size(tmp_path):
    pool = shared_pool(workers=2, servers=2, feeders=1)
    expected = check_all_roles(pool, tmp_path)
    resized = [
        *shared_pool(workers=3).run(run, "table", tmp_path, resume=True),
        run("table", tmp_path, resume=True),
    ]
    torch.testing.assert_close(resized, [expected] * 4, rtol=0, atol=1e-5)

    flip_a_bit(f"{folders(tmp_path)[0]}/store-0.shard-1.safetensors")
    with pytest.raises(gw.storage.DamagedError, match=r"store-0\.shard-1\.safetensors"):
        pool.run(run, "table", tmp_path, resume=True)


@pytest.mark.service
def test_servers_write_their_shards_to_a_bucket(minio, bucket):
    with Pool(workers=2, servers=2, env=minio.environment) as pool:
        check_all_roles(pool, f"{bucket}/run")


def test_equal_tensors_are_written_once_by_several_workers_and_others_by_each(tmp_path):
    def save_and_load():
        def make(scale):
            same = [torch.full((1 << 18,), scale * (index + 1.0)) for index in range(4)]
            return gw.State(same=same, own=torch.full((1 << 18,), scale * gw.rank()), rank=scale * gw.rank())

        make(1.0).save(tmp_path, background=True)
        state = make(0.0)
        state.wait()
        copied = background.buffer().block.nbytes
        state.load(tmp_path)
        assert_identical(vars(state), vars(make(1.0)))
        return copied

    shared_pool(workers=2).run(lambda: background.buffer().release())
    assert [round(size / 2**20) for size in shared_pool(workers=2).run(save_and_load)] == [3, 3]
    assert round(sum(path.stat().st_size for path in tmp_path.glob("*/*")) / 2**20) == 6


def test_a_sharded_worker_reads_no_other_workers_slices(tmp_path):
    def files_read():
        read, names = tensor_file.read, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                tensor_file, "read", lambda file, *rest: names.append(file.name) or read(file, *rest)
            )
            run("dense", tmp_path, shard=True, resume=True)
        return [name for name in names if name.startswith("optimizer")]

    shared_pool(workers=2).run(run, "dense", tmp_path, shard=True)
    assert shared_pool(workers=2).run(files_read) == [[f"optimizer.worker-{r}.safetensors"] for r in (0, 1)]


def test_a_new_worker_keeps_its_own_random_state(tmp_path):
    def draw(number, call):
        seed(number + gw.rank())
        getattr(gw.State(), call)(tmp_path)
        return torch.rand(1).item()

    saved = shared_pool(workers=2).run(draw, 0, "save")
    *old, new = shared_pool(workers=3).run(draw, 50, "load")
    assert old == saved and new == torch.rand(1, generator=torch.Generator().manual_seed(52)).item()


def test_damage_that_only_one_worker_reads_sends_all_back(tmp_path):
    pool = shared_pool(workers=2)
    pool.run(lambda: [marked(step).save(tmp_path) for step in (1, 2)])
    flip_a_bit(f"{folders(tmp_path)[1]}/random-state.worker-1.safetensors")
    assert pool.run(loaded_step, tmp_path) == [1, 1]


@pytest.mark.parametrize("in_background", [False, True])
def test_one_workers_failed_write_is_raised_on_all_and_the_job_goes_on(tmp_path, in_background):
    def save():
        state = marked(1)
        state.save(tmp_path)
        with pytest.MonkeyPatch.context() as patch:
            if gw.rank() == 1:
                patch.setattr(tensor_file, "write", lambda *_: 1 / 0)
            with pytest.raises(gw.Error, match="failed on worker 1: ZeroDivisionError"):
                state.save(tmp_path, keep=1, background=in_background)
                state.wait()
        return loaded_step(tmp_path)

    assert shared_pool(workers=2).run(save) == [1, 1]
    assert [path.name for path in tmp_path.glob("checkpoint-00000002-*/*")] == ["unfinished"]


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (lambda url: marked(0).save(url / str(gw.rank())), gw.MismatchError, "the folder is"),
        (lambda url: marked(0).load(url / str(gw.rank())), gw.MismatchError, "the folder is"),
        (lambda url: getattr(marked(0), ["save", "load"][gw.rank()])(url), gw.MismatchError, "the call is"),
        (
            lambda url: gw.State(x=[0, object()][gw.rank()]).save(url),
            gw.UsageError,
            "worker 1: cannot save x",
        ),
    ],
)
def test_workers_that_disagree_all_raise(tmp_path, call, error, complaint):
    for outcome in shared_pool(workers=2).outcomes(call, tmp_path):
        assert isinstance(outcome, error) and complaint in str(outcome)
    assert list(tmp_path.iterdir()) == []


def test_hosts_without_a_shared_folder_then_a_worker_that_dies_while_writing(tmp_path):
    def own_folder():
        return tmp_path / f"host-{gw.rank()}/checkpoints"

    def save_as_on_sagemaker():
        config = own_folder().parent / "input/config"
        config.mkdir(parents=True)
        (config / "resourceconfig.json").write_text(json.dumps({"current_host": "a", "hosts": ["a"]}))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SAGEMAKER_BASE_DIR", str(own_folder().parent))
            for step in (1, 2, 3):
                marked(step).save(own_folder(), keep=2)
        return [name.split("-")[1] for name in sorted(os.listdir(own_folder()))]

    def die_while_writing():
        if gw.rank() == 1:
            saving._Save._write_files = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        marked(4).save(tmp_path / "merged", keep=1)

    with Pool(hosts=parse_hosts("localhost:1,127.0.0.1:1")) as pool:
        with pytest.raises(gw.storage.StorageError, match="a folder that all hosts share"):
            pool.run(lambda: marked(0).save(own_folder()))
        assert pool.run(save_as_on_sagemaker) == [["00000002", "00000003"]] * 2
        for rank in (0, 1):
            gw.storage.copy(tmp_path / f"host-{rank}/checkpoints", tmp_path / "merged")
        assert pool.run(loaded_step, tmp_path / "merged") == [3, 3]

        survivor, victim = pool.outcomes(die_while_writing)
    assert (
        isinstance(victim, WorkerDied) and isinstance(survivor, gw.PeerError) and "worker 1" in str(survivor)
    )
    assert loaded_step(tmp_path / "merged") == 3
