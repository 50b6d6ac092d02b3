"""The order of launches, and what ends a wait for NCCL, with mocks. `tests/gpu` has the real GPU."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import gradwire as gw
from gradwire.collectives import gpu


@pytest.fixture
def nccl(monkeypatch):
    communicator = mock.Mock(**{"is_broken.return_value": False})
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(gpu, "NcclTransport", lambda *_: communicator)
    monkeypatch.setattr(gpu, "_ABORT_AFTER_S", 0.05)
    return communicator


@pytest.fixture
def runner(nccl):
    links = mock.Mock(key="world", explain=lambda error: gw.PeerError("worker 1 died"))
    exchange = mock.Mock(share=lambda own: [own, (1, "another GPU")])
    runner = gpu.GpuRunner(links, exchange, mock.Mock(), gpu.LaunchOrder(), "auto")
    yield runner
    runner.close()


def launch(runner, run):
    return runner.run(mock.Mock(run=run), mock.Mock(), lambda transport: None)


@pytest.mark.parametrize("garbage", [7, -7], ids=["plausible", "impossible"])
def test_an_operation_that_reads_from_the_gpu_is_ended_by_a_lost_peer(nccl, runner, garbage):
    aborted = threading.Event()
    nccl.abort = aborted.set

    def gather_rows(transport, match):
        nccl.is_broken.return_value = True
        assert aborted.wait(5)  # as `counts.tolist()` waits for a kernel
        return torch.empty(garbage)

    with pytest.raises(gw.PeerError):
        launch(runner, gather_rows)


def test_a_broken_gpu_does_not_keep_a_communicator_open(nccl, runner):
    launch(runner, lambda transport, match: None)
    torch.cuda.Stream().record_event().query.side_effect = RuntimeError("device-side assert triggered")
    runner.close()
    nccl.close.assert_called_once()


def test_overlapping_groups_launch_in_one_order():
    teams = {"a": (0, 1), "b": (1, 2), "c": (0, 2), "d": (0, 1, 2)}
    orders, launched = [gpu.LaunchOrder() for _ in range(3)], [[] for _ in range(3)]
    meetings = {key: threading.Barrier(len(team), timeout=60) for key, team in teams.items()}
    proposals = {key: {} for key in teams}

    def lead(key, rank):
        pauses = random.Random(f"{key}{rank}")

        def latest_of(proposal):
            proposals[key][rank] = proposal
            meetings[key].wait()
            return max(proposals[key].values())

        for step in range(40):
            time.sleep(pauses.random() / 1000)
            with orders[rank].turn(key, latest_of, lambda: None):
                meetings[key].wait()  # like a kernel, this ends only once all members have launched it
                launched[rank].append((key, step))

    with ThreadPoolExecutor(9) as threads:
        for future in [threads.submit(lead, key, rank) for key, team in teams.items() for rank in team]:
            future.result()
    common = set(launched[0]) & set(launched[1])
    assert len(common) == 80
    assert [call for call in launched[0] if call in common] == [
        call for call in launched[1] if call in common
    ]
