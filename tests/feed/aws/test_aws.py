"""AWS's protocol in both directions, against stubs generated from its contract."""

import importlib
import itertools
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import torch

import gradwire as gw
from gradwire.errors import ProtocolError
from gradwire.feed import AwsReader, DatasetError
from gradwire.feed.aws import protocol
from gradwire.feed.aws.server import AwsServer
from gradwire.feed.sampling.plan import EpochPlan
from tests.feed.helpers import protoc, served
from tests.support.jobs import finish

AWS = ["--aws", "--aws-port", 0, "--feeders", 2]


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    folder, fixtures = tmp_path_factory.mktemp("stubs"), Path(__file__).parents[1] / "fixtures"
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    protoc(f"-I{fixtures}", *outputs, "dataset_feed.proto")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        modules = map(importlib.import_module, ["dataset_feed_pb2", "dataset_feed_pb2_grpc"])
        return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


def test_concurrent_trainers_share_full_batches_until_the_stream_ends(stubs):
    arguments = ["tests.feed.datasets:digits", *AWS, "--batch-size", 64, "--epochs", 2, "--shuffle"]
    with served(*arguments) as service, grpc.insecure_channel(service.address) as channel:
        stub = stubs.DatasetFeedStub(channel)
        all_reading = threading.Barrier(3, timeout=100)

        def train(_):
            stream = stub.get_examples(stubs.Dummy(), timeout=150)
            first = next(stream)
            all_reading.wait()
            batches = []
            for example in itertools.chain([first], stream):
                images = np.frombuffer(example.image, np.float32).reshape(64, 1, 28, 28)
                assert np.array_equal(images[:, 0, 27, 27] % 10, np.frombuffer(example.label, np.int8))
                batches.append(images[:, 0, 0, 0].astype(int).tolist())
            return batches

        with ThreadPoolExecutor(3) as trainers:
            received = list(itertools.chain(*trainers.map(train, range(3))))
        local = gw.Feed(range(6403), batch_size=64, shuffle=True, drop_last=True)
        assert sorted(received) == sorted(batch.tolist() for batch in [*local, *local])
        assert list(stub.get_examples(stubs.Dummy(), timeout=150)) == []
        assert stub.shutdown(stubs.Dummy(), timeout=150) == stubs.Dummy()
        finish(service.process).succeeded()


def test_a_trainer_that_finds_nothing_left_is_reported_and_a_connection_stops_the_service(stubs):
    with served("tests.feed.datasets:digits", *AWS, "--batch-size", 6403) as service:
        stop_port = re.search(
            r"connection to 127.0.0.1:(\d+) stops", service.process.stdout.readline().decode()
        )
        for expected in (1, 0):
            with AwsReader(service.address) as reader:
                assert len(list(reader)) == expected
        socket.create_connection(("127.0.0.1", int(stop_port[1])), 60).close()
        assert (
            "gets no batch: all 1 have gone to other trainers" in finish(service.process).succeeded().stderr
        )


def test_a_label_that_does_not_fit_int8_fails_every_stream_and_the_service(stubs):
    with served("tests.feed.datasets:overflowing_labels", *AWS, "--batch-size", 4) as service:
        with grpc.insecure_channel(service.address) as channel:
            stream = stubs.DatasetFeedStub(channel).get_examples(stubs.Dummy(), timeout=150)
            assert [list(next(stream).label), list(next(stream).label)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
            with pytest.raises(grpc.RpcError, match="label 200 does not fit"):
                next(stream)
        with AwsReader(service.address) as reader:
            with pytest.raises(gw.PeerError, match="label 200 does not fit"):
                list(reader)
            reader.shutdown()
        outcome = finish(service.process)
        assert outcome.status == 1 and "label 200" in outcome.stderr


def test_a_reader_that_leaves_while_it_waits_takes_no_batch_along(caplog):
    batches = iter([(torch.zeros(1, 2), torch.tensor([label])) for label in range(3)])
    prefetcher = SimpleNamespace(restart=lambda tasks: None, take=batches.__next__)
    server = AwsServer(prefetcher, EpochPlan(3, 1), 1, threading.Event())
    assert list(server._get_examples(None, SimpleNamespace(is_active=lambda: False, peer=str))) == []
    assert "left after 0 batches" in caplog.text
    examples = server._get_examples(None, SimpleNamespace(is_active=lambda: True, peer=str))
    assert [next(examples).label[0] for _ in range(3)] == [0, 1, 2]
    examples.close()
    assert "left after 3 batches" in caplog.text


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"image": torch.zeros(2)}, "pair"),
        ([torch.zeros(2, 3), torch.zeros(2, 10)], "one label each"),
        ([torch.zeros(2, 3), torch.tensor([1.0, 0.5])], "label 0.5"),
        ([torch.zeros(2, 3), torch.tensor([-129, 0])], "label -129"),
        ([torch.zeros(1).expand(2, 25 << 20), torch.tensor([0, 0])], "200 MiB"),
    ],
)
def test_batches_that_the_protocol_would_garble_are_refused(batch, message):
    with pytest.raises(DatasetError, match=message):
        protocol.encode(batch, 2)


@pytest.fixture
def aws_like(stubs):
    """A server that, like AWS's, sends its 100 batches and then never ends the stream."""
    stopped = threading.Event()

    class Servicer(stubs.DatasetFeedServicer):
        def get_examples(self, request, context):
            for number in range(100):
                rows = 2000 if number == 50 else 2  # over gRPC's default limit of 4 MB
                image = np.full((rows, 1, 28, 28), number, np.float32)
                yield stubs.Example(image=image.tobytes(), label=np.full(rows, -number, np.int8).tobytes())
            stopped.wait(150)

        def shutdown(self, request, context):
            stopped.set()
            return stubs.Dummy()

    server = grpc.server(ThreadPoolExecutor(4))
    stubs.add_DatasetFeedServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield SimpleNamespace(address=f"127.0.0.1:{port}", stopped=stopped)
    stopped.set()
    server.stop(0)


def test_our_reader_pauses_after_5_of_100_batches_and_gets_the_other_95(aws_like):
    with AwsReader(aws_like.address, (1, 28, 28), batches=100) as reader:
        batches = [*itertools.islice(reader, 5), *reader]
        reader.shutdown()
    assert [(images.mean().item(), labels[0].item()) for images, labels in batches] == [
        (n, -n) for n in range(100)
    ]
    assert (batches[50][0].shape, batches[50][1].dtype) == ((2000, 1, 28, 28), torch.int64)
    assert aws_like.stopped.is_set()


def test_our_reader_does_not_wait_for_ever_or_guess_a_shape(aws_like):
    with (
        AwsReader(aws_like.address, timeout_s=0.3) as reader,
        pytest.raises(gw.DeadlineError, match="batches="),
    ):
        list(reader)
    with (
        AwsReader(aws_like.address, (3, 32, 32)) as reader,
        pytest.raises(ProtocolError, match="image_shape"),
    ):
        list(reader)
