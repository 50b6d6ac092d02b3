"""What ends a wait for NCCL. Mocks stand for the GPU here; `tests/gpu` has the real one."""

import threading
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
