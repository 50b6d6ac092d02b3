"""Kills, full disks, damage, pruning and rival jobs."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

import gradwire as gw
from gradwire.state.checkpoint import manifest
from gradwire.storage import DamagedError, ExistsError, StorageError, local, location, tensor_file
from tests.state.checkpoint.support import (
    become_another_job,
    flip_a_bit,
    folders,
    loaded_step,
    marked,
    save_steps,
)
from tests.support.jobs import run_command, write_script
from tests.support.requirements import missing

FILES = ["manifest.json", "worker-0.json", "model.worker-0.safetensors", "random-state.worker-0.safetensors"]


def numbers(place):
    return [int(os.path.basename(folder).split("-")[1]) for folder in folders(place)]


def save_and_die(place, step, moment, client):
    """Save in a child that is killed before its `moment`-th change to the storage. False if it finished."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    try:
        moments = itertools.count()

        def tick():
            if next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        if client:
            for operation in ("PutObject", "DeleteObject", "DeleteObjects"):
                client.meta.events.register(f"before-send.s3.{operation}", lambda **_: tick())
        else:
            write = location.Writer.write
            location.Writer.write = lambda *arguments: tick() or write(*arguments)
            changes = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
            sys.addaudithook(lambda event, _: event in changes and tick())
        marked(step).save(place, keep=1, client=client)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("previous", [None, 1])
def test_a_kill_at_any_moment_leaves_the_old_step_or_the_new(place, previous, request):
    client = request.getfixturevalue("minio").client() if place.startswith("s3://") else None
    steps = []
    for moment in itertools.count():
        url = f"{place}/{moment}"
        save_steps(url, [previous] if previous else [])
        killed = save_and_die(url, 2, moment, client)
        steps.append(loaded_step(url))
        save_steps(url, [3], keep=1)
        assert len({os.path.dirname(file) for file in gw.storage.list(url)}) == 1
        if not url.startswith("s3://"):
            assert not any(name.endswith(".partial") for *_, names in os.walk(url) for name in names)
        if not killed:
            break
    turn = steps.index(2)
    assert turn > 5 and steps == [previous] * turn + [2] * (len(steps) - turn)


@pytest.mark.service
def test_a_full_disk_keeps_the_previous_checkpoint_and_fails_the_process(tmp_path):
    script = """
        import errno, torch, gradwire as gw
        state = gw.State(weights=torch.ones(150_000), step=1)
        state.save("disk", keep=1)
        state.step = 2
        try:
            state.save("disk", keep=1)
        except gw.storage.StorageError as error:
            assert error.errno == errno.ENOSPC
        assert state.load("disk") and state.step == 1
        state.weights = torch.ones(10)
        state.save("disk", keep=2)
        print("the space was given back")
        state.weights = torch.ones(150_000)
        state.save("disk", background=True)
    """
    (tmp_path / "disk").mkdir()
    on_a_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none disk && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*on_a_small_disk, "true"], cwd=tmp_path).returncode:
        missing("needs `unshare` and mount namespaces")
    outcome = run_command([*on_a_small_disk, sys.executable, write_script(tmp_path, script)], cwd=tmp_path)
    assert outcome.status == 1 and "the space was given back" in outcome.stdout, outcome
    assert re.search(r"StorageError: .*weights.worker-0.safetensors: No space left", outcome.stderr), outcome


@pytest.mark.parametrize("next_call", ["wait", "save", "load", "shutdown"])
def test_a_failed_background_save_is_raised_once_by_the_next_call(tmp_path, monkeypatch, next_call):
    def refuse(*_):
        raise StorageError("out of order")

    state = marked(1)
    state.save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "write", refuse)
        state.save(tmp_path, keep=1, background=True)
        calls = {"wait": state.wait, "shutdown": gw.shutdown}
        with pytest.raises(StorageError, match=r"state\.save failed on worker 0: out of order"):
            calls.get(next_call, lambda: getattr(state, next_call)(tmp_path))()
    state.wait()
    assert numbers(tmp_path) == [1] and loaded_step(tmp_path) == 1


def truncate(url):
    with gw.storage.open(url, "wb") as file:
        file.write(b"{}")


@pytest.mark.parametrize("harm", [flip_a_bit, truncate, gw.storage.delete])
def test_damage_is_reported_by_name_and_the_checkpoint_before_is_used(place, harm, caplog):
    for name in FILES:
        url = f"{place}/{name}-case"
        save_steps(url, [1, 2])
        older, newer = folders(url)
        harm(f"{newer}/{name}")
        assert loaded_step(url) == 1
        assert f"{newer}/{name} is" in caplog.text

        harm(f"{older}/{name}")
        state = marked(0)
        with pytest.raises(DamagedError, match=f"(?s)no checkpoint.*{newer}/{name}.*{older}/{name}"):
            state.load(url)
        assert state.step == 0 and not state.model.weight.any()


def test_a_change_to_any_field_of_the_manifest_is_noticed(tmp_path):
    save_steps(tmp_path, [1])
    (path,) = tmp_path.glob("*/manifest.json")
    fields = json.loads(path.read_text())
    for name in fields:
        path.write_text(json.dumps(fields | {name: 2}))
        with pytest.raises(DamagedError, match=r"manifest\.json"):
            loaded_step(tmp_path)


def test_a_later_format_or_an_unreadable_file_is_an_error_not_a_reason_to_go_back(tmp_path, monkeypatch):
    save_steps(tmp_path, [1, 2])
    reader = local.LocalPath.reader

    def deny_the_newest(self, progress=None):
        if "00000002" in self.url:
            raise gw.storage.CredentialsError("denied")
        return reader(self, progress)

    with monkeypatch.context() as patch, pytest.raises(gw.storage.CredentialsError):
        patch.setattr(local.LocalPath, "reader", deny_the_newest)
        loaded_step(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FIRST_VERSION", manifest.VERSION + 1)
        save_steps(tmp_path, [3])
    with pytest.raises(gw.UsageError, match="upgrade gradwire"):
        loaded_step(tmp_path)


def test_pruning_keeps_the_newest_and_whatever_is_not_ours(place):
    save_steps(place, [1, 2])
    (oldest, _) = folders(place)
    theirs = [
        f"{oldest}/ema.safetensors",
        f"{place}/checkpoint-500/model.worker-0.safetensors",
        f"{place}/log",
    ]
    for url in theirs:
        truncate(url)
    save_steps(place, [3, 4, 5], keep=2)
    assert numbers(place) == [4, 5]
    assert [url for url in gw.storage.list(place) if os.path.dirname(url) not in folders(place)] == theirs


@pytest.mark.parametrize("found_by_loading", [False, True])
def test_damaged_checkpoints_do_not_count_as_kept(tmp_path, found_by_loading):
    save_steps(tmp_path, [1, 2])
    (flip_a_bit if found_by_loading else truncate)(f"{folders(tmp_path)[1]}/model.worker-0.safetensors")
    if found_by_loading:
        loaded_step(tmp_path)
    save_steps(tmp_path, [3], keep=2)
    assert numbers(tmp_path) == [1, 2, 3]
    save_steps(tmp_path, [4], keep=2)
    assert numbers(tmp_path) == [3, 4]


def test_a_job_cannot_save_over_a_run_that_it_has_not_loaded(place):
    first = marked(1)
    first.save(place)
    become_another_job()
    second = marked(2)
    with pytest.raises(ExistsError, match=r"another job.*checkpoint-00000001.*state\.load"):
        second.save(place, keep=1)
    second.load(place)
    second.save(place)
    with pytest.raises(ExistsError, match="checkpoint-00000002"):
        first.save(place, keep=1)
    assert numbers(place) == [1, 2]


def test_a_rerun_claims_the_best_models_folder_without_taking_its_state(tmp_path):
    marked(1).save(tmp_path / "best")
    become_another_job()
    with pytest.raises(ExistsError, match=r"gw\.State\(\)\.load"):
        marked(2).save(tmp_path / "best")
    assert gw.State().load(tmp_path / "best")
    marked(2).save(tmp_path / "best", keep=1)
    assert numbers(tmp_path / "best") == [2]


@pytest.mark.parametrize(("owner", "name"), [(tensor_file, "write"), (manifest.Manifest, "write")])
def test_of_two_overlapping_saves_one_is_refused(place, monkeypatch, owner, name):
    save_steps(place, [1])
    slow, fast = marked(0), marked(0)
    assert slow.load(place) and fast.load(place)
    slow.step, fast.step = "slow", "fast"
    original = getattr(owner, name)

    def overtaken(*arguments):
        monkeypatch.setattr(owner, name, original)
        fast.save(place, keep=1)
        return original(*arguments)

    monkeypatch.setattr(owner, name, overtaken)
    with pytest.raises(ExistsError, match="another job"):
        slow.save(place, keep=1)
    assert len(folders(place)) == 1 and slow.load(place) and slow.step == "fast"


def test_a_reader_follows_a_job_that_prunes_what_it_was_reading(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    read = tensor_file.read_whole

    def pruned_meanwhile(*arguments):
        monkeypatch.setattr(tensor_file, "read_whole", read)
        save_steps(tmp_path, [2], keep=1)
        return read(*arguments)

    monkeypatch.setattr(tensor_file, "read_whole", pruned_meanwhile)
    assert loaded_step(tmp_path) == 2
