"""Several hosts. The suite runs on pretended ones, which needs no privileges; real namespaces follow."""

import contextlib
import json
import select
import subprocess
import sys
from unittest import mock

import pytest
import torch

import gradwire as gw
from gradwire.collectives import operations, world
from gradwire.collectives.mesh.links import PeerLinks
from tests.collectives.transports.suite import TransportSuite
from tests.optim.reference import compare, large_mlp
from tests.support import hosts
from tests.support.jobs import run_command, started, wait_until, write_script
from tests.support.pool import shared_pool


class Hosts:
    """A pool whose workers cannot reach each other's memory unless `host_of` gives them the same letter."""

    def __init__(self, host_of):
        self.host_of = host_of

    def run(self, check):
        host_of = self.host_of

        def is_local(links, peer, location):
            return host_of[links.ranks[peer]] == host_of[gw.rank()]

        def on_hosts():
            gw.init()
            gw.shutdown()
            try:
                with mock.patch.object(PeerLinks, "is_local", is_local):
                    return check()
            finally:
                gw.shutdown()

        return shared_pool(len(host_of)).run(on_hosts)


class TestHierarchy(TransportSuite):
    transport_name = "shm within hosts, gloo between them"

    @pytest.fixture(
        params=["aab", *(pytest.param(layout, marks=pytest.mark.slow) for layout in ("aabb", "aba"))]
    )
    def pool(self, request):
        return Hosts(request.param)

    @pytest.mark.parametrize("shard", [False, True])
    def test_training_matches_one_process(self, pool, shard):
        pool.run(lambda: compare(make_model=large_mlp, shard=shard) and None)


def test_a_leader_that_leaves_with_a_transfer_in_flight_is_named_by_those_who_await_its_result():
    def check():
        gw.barrier()
        operation = operations.allreduce(torch.ones(1 << 20), "sum", "bucket", in_place=True)
        operation.overlaps, group = True, world.current().default_group
        if gw.rank() == 2:  # the other host never sends
            operation.run = lambda transport, match: None
            group.run(operation)
            world.current().member.get("named", 100)
        elif gw.rank() == 0:
            group.submit(operation)
            wait_until(lambda: group.engine._in_flight, "the transfer")
            group.close(drain=False)
        else:
            with pytest.raises(gw.PeerError, match="allreduce 'bucket' failed: worker 0 gave up"):
                group.run(operation)
            world.current().member.put("named", True)

    Hosts("aab").run(check)


@pytest.mark.service
def test_each_byte_crosses_the_network_once_per_host(tmp_path):
    script = write_script(
        tmp_path,
        """
        import json, psutil, torch, gradwire as gw
        tensor = torch.full((1 << 22,), float(gw.rank()))
        gw.barrier()
        before = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
        gw.allreduce_(tensor)
        gw.barrier()
        sent = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent - before
        print(json.dumps([tensor.unique().tolist(), sent / tensor.nbytes]))
        """,
    )
    with hosts.Network(2) as network:
        network.start_sshd()
        launch = [sys.executable, "-m", "gradwire.cli", "run", "--hosts", "host0:2,host1:1", script]
        outcome = run_command(network[0].command(*launch)).succeeded()
    for rank in range(3):
        values, copies_sent = json.loads(outcome.lines(rank)[-1])
        assert values == [pytest.approx(1.0)] and 0.9 < copies_sent < 1.15


@pytest.mark.service
def test_a_call_to_a_host_that_has_vanished_ends_without_our_launcher(tmp_path):
    script = write_script(
        tmp_path,
        """
        import gradwire as gw, gradwire.membership.network as network
        network._UNACKNOWLEDGED_LIMIT_S = 2
        gw.barrier()
        print("ready", flush=True)
        input()
        try:
            gw.barrier()
        except gw.PeerError as error:
            print(error, flush=True)
        """,
    )
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "host0", "MASTER_PORT": 29500}
    with hosts.Network(2) as network, contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                started(host.command(sys.executable, script), env=job | {"RANK": rank}, stdin=subprocess.PIPE)
            )
            for rank, host in enumerate(network)
        ]
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * 2
        with network.unplugged(network[1]):
            for rank, worker in enumerate(workers):
                worker.stdin.write(b"\n")
                worker.stdin.flush()
                assert select.select([worker.stdout], [], [], 25)[0], "the barrier hangs"
                assert f"barrier failed: worker {1 - rank}" in worker.stdout.readline().decode()
