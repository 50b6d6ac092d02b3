"""`gradwire feed serve`, and feeds that read from it."""

import contextlib
import itertools
import json
import runpy
import signal
import socket
import sys

import grpc
import psutil
import pytest
import torch
from click.testing import CliRunner
from grpc_health.v1 import health_pb2, health_pb2_grpc

import gradwire as gw
from gradwire.cli.main import main
from gradwire.errors import AuthenticationError
from gradwire.feed import DatasetError, Service
from gradwire.feed.proto import feed_pb2
from gradwire.feed.protocol import credentials, messages
from gradwire.feed.protocol.pickled_source import pickle_source
from gradwire.wire import Endpoint, connect
from tests.feed import datasets
from tests.feed.helpers import SECRET, indices, plain, protoc, served
from tests.support.jobs import finish, is_running, run_command, wait_until, write_script
from tests.support.requirements import ROOT, require_program

NAMES = ["augmented", "mixed", "large", "sharded", "raising", "deadly"]


@pytest.fixture(scope="module")
def secret_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("service") / "secret"
    path.write_text(SECRET + "\n")
    return path


@pytest.fixture(scope="module")
def service(secret_file):
    targets = [f"tests.feed.datasets:{name}" for name in NAMES]
    with served(*targets, "--feeders", 2, "--port", 0, "--secret-file", secret_file) as running:
        yield running


@pytest.fixture(scope="module")
def stub(service, tmp_path_factory):
    """What another program would generate from the published definition."""
    folder, name = tmp_path_factory.mktemp("stubs"), "gradwire/feed/proto/feed"
    protoc(f"-I{ROOT / 'src'}", f"--grpc_python_out={folder}", f"{name}.proto")
    with grpc.insecure_channel(service.address) as channel:
        yield runpy.run_path(f"{folder}/{name}_pb2_grpc.py")["FeedServiceStub"](channel)


def proven(stub, secret=SECRET):
    nonce = stub.Challenge(feed_pb2.ChallengeRequest(), timeout=60).value
    return [
        (credentials.NONCE_KEY, nonce),
        (credentials.PROOF_KEY, credentials.proof(secret.encode(), nonce)),
    ]


def first_feeder(stub):
    feeder = next(stub.Watch(feed_pb2.WatchRequest(), metadata=proven(stub), timeout=60)).feeders[0]
    return Endpoint("127.0.0.1", feeder.port)


def listening(process):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    sockets = []
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):  # a feeder that an earlier test's sample has killed
            sockets += member.net_connections()
    return [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]


@pytest.mark.parametrize("grpc_only", [False, True])
@pytest.mark.parametrize("name", ["augmented", "mixed", "sharded"])
def test_a_service_makes_the_batches_that_a_worker_would(service, name, grpc_only):
    options = {"global_batch_size": 7, "shuffle": True, "seed": 2}
    feed = gw.Feed(Service(service.address, secret=SECRET, name=name, grpc_only=grpc_only), **options)
    local = gw.Feed(getattr(datasets, name), **options)
    assert len(feed) == len(local) and plain([*feed, *feed]) == plain([*local, *local])


@pytest.mark.parametrize("grpc_only", [False, True])
def test_a_batch_may_be_larger_than_a_grpc_message(service, grpc_only):
    feed = gw.Feed(Service(service.address, secret=SECRET, name="large", grpc_only=grpc_only), batch_size=12)
    assert torch.equal(
        torch.cat([images for images, _ in feed]), torch.arange(24.0)[:, None].expand(-1, 1 << 17)
    )


def test_feeders_out_of_reach_are_reached_through_grpc(service, monkeypatch, caplog):
    def blocked(*arguments, **options):
        raise gw.PeerError("cannot reach the feeder")

    monkeypatch.setattr("gradwire.feed.client.directory.connect", blocked)
    feed = gw.Feed(Service(service.address, secret=SECRET, name="mixed"), batch_size=10)
    assert indices(batch["index"] for batch in feed) == list(range(10)) and "slower way" in caplog.text


def test_several_services_share_the_work_and_one_may_be_down(service):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        alias, down = (
            service.address.replace("127.0.0.1", "localhost"),
            f"127.0.0.1:{unused.getsockname()[1]}",
        )
        feed = gw.Feed(Service(down, service.address, alias, secret=SECRET, name="augmented"), batch_size=1)
        wait_until(lambda: [f["state"] for f in feed.status()["feeders"].values()] == ["working"] * 4, "all")
        assert indices(index for index, _ in feed) == list(range(97))
    assert all(feeder["batches"] for feeder in feed.status()["feeders"].values())


def test_a_reader_that_stops_reading_does_not_hold_up_the_feeder(stub):
    feeder = first_feeder(stub)
    with connect(feeder, SECRET.encode()) as stuck, connect(feeder, SECRET.encode()) as other:
        for connection in (stuck, other):
            connection.send([messages.OPEN, messages.VERSION, "large", 1, False])
            connection.receive(60)
        requests = [[ticket, [0, False, 0, 0, 1 + ticket**2 // 3], False] for ticket in range(8)]
        for connection in (stuck, other):
            connection.send([messages.MAKE, requests, [], 2])
        for connection in (other, stuck):
            answered = []
            while len(answered) < 8:
                answered += [answer[1] for answer in connection.receive(60).header[0]]
            assert answered == list(range(8))


def test_the_words_of_the_first_release_get_its_answers(stub):
    released = json.loads((ROOT / "tests/feed/fixtures/exchange_v1.json").read_text())
    with connect(first_feeder(stub), SECRET.encode()) as connection:
        connection.send(["open", 1, "mixed", 1, False])
        assert connection.receive(60).header == ["opened", 10]
        connection.send(["make", [[7, released["task"], False]], [], 2])
        frame = connection.receive(60)
    outline, block = bytes.fromhex(released["outline"]), bytes.fromhex(released["block"])
    assert frame.header == [[["batch", 7, outline, len(block), None]], []]
    assert b"".join(frame.payloads) == block


def test_a_cancelled_reader_takes_nothing_from_the_next(service):
    source = Service(service.address, secret=SECRET, name="augmented")
    first, second = gw.Feed(source, batch_size=1), gw.Feed(source, batch_size=1)
    early = indices(index for index, _ in itertools.islice(first, 5))
    first.close()
    second.load_state_dict(first.state_dict())
    assert early + indices(index for index, _ in second) == list(range(97))


@pytest.mark.parametrize("grpc_only", [False, True])
@pytest.mark.parametrize(("name", "message"), [("raising", "image 13 is truncated"), ("deadly", "killed 3")])
def test_a_bad_sample_is_named_and_the_service_goes_on(service, name, message, grpc_only):
    feed = gw.Feed(Service(service.address, secret=SECRET, name=name, grpc_only=grpc_only), batch_size=4)
    with pytest.raises(DatasetError, match=message) as caught:
        list(feed)
    assert caught.value.index == 13
    assert len(list(gw.Feed(Service(service.address, secret=SECRET, name="mixed"), batch_size=5))) == 2


def test_plain_ddp_jobs_each_read_their_share(service, secret_file, tmp_path):
    script = """
        import sys, torch, torch.distributed as dist, gradwire as gw

        def work(rank):
            dist.init_process_group("gloo", init_method=f"file://{sys.argv[3]}", rank=rank, world_size=2)
            service = gw.feed.Service(sys.argv[1], secret_file=sys.argv[2], name="mixed")
            seen = torch.zeros(10)
            for batch in gw.Feed(service, batch_size=2):
                seen[batch["index"]] += 1 + rank
            dist.all_reduce(seen)
            if rank == 0:
                print(seen.int().tolist(), flush=True)
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    command = [
        sys.executable,
        write_script(tmp_path, script),
        service.address,
        secret_file,
        tmp_path / "store",
    ]
    outcome = run_command(command, env={"GLOO_SOCKET_IFNAME": "lo"}).succeeded()
    assert outcome.stdout.splitlines()[-1] == "[1, 1, 2, 2, 1, 1, 2, 2, 1, 2]"


def test_it_listens_on_loopback_and_answers_health_checks(service):
    assert {address.ip.removeprefix("::ffff:") for address in listening(service.process)} == {"127.0.0.1"}
    with grpc.insecure_channel(service.address) as channel:
        for name in ("", "gradwire.feed.v1.FeedService"):
            answer = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=name), 60
            )
            assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_a_wrong_secret_or_name_is_refused(service):
    with pytest.raises(AuthenticationError, match="refused our secret"):
        len(gw.Feed(Service(service.address, secret="not the secret at all"), batch_size=1))
    for name in (None, "train"):
        with pytest.raises(gw.UsageError, match="serves augmented, mixed"):
            len(gw.Feed(Service(service.address, secret=SECRET, name=name), batch_size=1))


@pytest.mark.parametrize("timeout_s", [None, -1, "60"])
def test_a_wrong_connect_timeout_is_refused(service, timeout_s):
    with pytest.raises(gw.UsageError, match="connect_timeout_s"):
        Service(service.address, secret=SECRET, connect_timeout_s=timeout_s)


def test_every_way_in_needs_a_fresh_proof(stub):
    def status(method, request, metadata):
        with pytest.raises(grpc.RpcError) as caught:
            next(method(request, metadata=metadata, timeout=60))
        return caught.value.code().name

    feeder, used = first_feeder(stub), proven(stub)
    assert list(next(stub.Watch(feed_pb2.WatchRequest(), metadata=used, timeout=60)).sources) == NAMES
    assert status(stub.Watch, feed_pb2.WatchRequest(), used) == "ABORTED"
    assert status(stub.Watch, feed_pb2.WatchRequest(), []) == "UNAUTHENTICATED"
    assert (
        status(stub.Tunnel, iter([feed_pb2.Chunk(port=feeder.port)]), proven(stub, "x")) == "UNAUTHENTICATED"
    )
    with socket.create_server(("127.0.0.1", 0)) as no_feeder:
        chunk = feed_pb2.Chunk(port=no_feeder.getsockname()[1])
        assert status(stub.Tunnel, iter([chunk]), proven(stub)) == "NOT_FOUND"
    with pytest.raises(AuthenticationError):
        connect(feeder, b"not the secret at all")


def test_a_feeder_of_a_service_takes_no_pickle(stub):
    pickled = pickle_source(datasets.Numbers(3), None)
    with connect(first_feeder(stub), SECRET.encode()) as connection:
        connection.send([messages.OPEN, messages.VERSION, pickled.digest, 1, False])
        assert "has no source" in connection.receive(60).header[2]
        with pytest.raises(gw.PeerError):
            connection.send([messages.SOURCE], [pickled.data])
            connection.receive(60)
    with pytest.raises(gw.UsageError, match="only its own code"):
        gw.Feed(Service("localhost", secret=SECRET), batch_size=1, collate_fn=list)


@pytest.mark.parametrize("task", [[0, False, 0, 5, 11], [0, False, 0, "a", 2], None])
def test_a_malformed_request_costs_only_its_connection(stub, task):
    feeder = first_feeder(stub)
    with connect(feeder, SECRET.encode()) as connection:
        connection.send([messages.OPEN, messages.VERSION, "mixed", 1, False])
        assert connection.receive(60).header == [messages.OPENED, 10]
        connection.send([messages.MAKE, [[0, task, False]], [], 2])
        with pytest.raises(gw.PeerError):
            connection.receive(60)
    connect(feeder, SECRET.encode()).close()


def test_tls_a_restart_in_mid_epoch_and_a_clean_stop(secret_file, tmp_path):
    openssl = require_program("openssl", "install it with the system's package manager")
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=feed", "-addext"]
    run_command(
        [openssl, *request, "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    ).succeeded()
    arguments = ["tests.feed.datasets:augmented", "--feeders", 1, "--secret-file", secret_file]
    arguments += ["--tls-cert", certificate, "--tls-key", key, "--collate", "tests.feed.datasets:as_lists"]

    with served(*arguments, "--port", 0) as first:
        with pytest.raises(gw.PeerError, match="agree on TLS"):
            len(gw.Feed(Service(first.address, secret=SECRET, connect_timeout_s=0.3), batch_size=1))
        source = Service(first.address, secret=SECRET, tls_ca=certificate, connect_timeout_s=150)
        feed = gw.Feed(source, batch_size=1)
        seen = [index for (index,), _ in itertools.islice(feed, 5)]
        family = psutil.Process(first.process.pid).children(recursive=True)
        first.process.kill()
        wait_until(lambda: not any(is_running(member.pid) for member in family), "the feeders to follow")
    with served(*arguments, "--port", first.address.rpartition(":")[2]) as second:
        assert seen + [index for (index,), _ in feed] == list(range(97))
        second.process.send_signal(signal.SIGTERM)
        finish(second.process).succeeded()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data:build", "needs --secret-file"),
        ("data:build --secret-file /dev/null", "shorter than 16"),
        ("data:build --secret-file /dev/zero", "over 1 MiB"),
        ("data:build --secret-file SECRET --batch-size 8", "--batch-size needs --aws"),
        ("data:build --secret-file SECRET --tls-key key", "go together"),
        ("data:build --aws", "--batch-size"),
        ("data.py --secret-file SECRET", "module:function"),
        ("no_such_module:build --secret-file SECRET", "cannot load"),
        ("os:getcwd --secret-file SECRET --tls-key SECRET --tls-cert SECRET", "no PEM certificate"),
    ],
)
def test_wrong_flags_are_refused(secret_file, monkeypatch, arguments, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    words = [str(secret_file) if word == "SECRET" else word for word in arguments.split()]
    result = CliRunner().invoke(main, ["feed", "serve", *words])
    assert result.exit_code == 2 and message in result.output
