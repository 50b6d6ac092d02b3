import contextlib
import json
import re
from pathlib import Path

from tests.support.jobs import finish, started

ALL_ROLES = Path(__file__).with_name("all_roles.py")
COMPANIONS = {"GRADWIRE_SERVERS": 1, "GRADWIRE_FEEDERS": 1}

# For tests.launch.scripts.worker_script. Each worker connects to every other at its stated address.
PLACE = """
import socket
from gradwire.wire import Endpoint, Listener, connect
listener = Listener(settings.secret, address=settings.bind_address)
member.put(f"endpoint/{rank}", listener.endpoint)
for other in range(settings.workers):
    connect(Endpoint(*member.get(f"endpoint/{other}")), settings.secret, force_tcp=True).close()
barrier("connected")
place = [socket.gethostname(), settings.bind_address]
place += [settings.local_rank, settings.local_size, settings.cross_rank]
found = {"rank": rank, "place": place, "secret": settings.secret.hex()}
os.write(1, f"REPORT {json.dumps(found)}\\n".encode())
"""

# A script for torchrun. Its workers must find torch's store, and one another, across hosts.
GLOO = """
import json, os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(()))
place = [int(total), *(os.environ[name] for name in ("MASTER_ADDR", "GROUP_RANK", "LOCAL_RANK"))]
os.write(1, f"REPORT {json.dumps({'rank': dist.get_rank(), 'place': place})}\\n".encode())
dist.destroy_process_group()
"""

ONE_AND_TWO = [
    ["host0", "10.77.0.1", 0, 1, 0],
    ["host1", "10.77.0.2", 0, 2, 1],
    ["host1", "10.77.0.2", 1, 2, 0],
]


def found_reports(*outcomes):
    lines = [line for o in outcomes for line in re.findall(r"REPORT (.*)", o.succeeded().stdout)]
    return sorted(map(json.loads, lines), key=lambda report: report["rank"])


def places(*outcomes):
    return [report["place"] for report in found_reports(*outcomes)]


def check_all_roles(hosts, *outcomes):
    """`hosts` names each rank's host."""
    workers = len(hosts)
    assert found_reports(*outcomes) == [
        {
            "rank": rank,
            "local_rank": hosts[:rank].count(host),
            "host": host,
            "pulled": [sum(range(1, workers + 1))] * 3,
            "total": sum(range(12)),
            "makers": ["feeder"],
        }
        for rank, host in enumerate(hosts)
    ], outcomes


def run_together(*commands):
    """Each argument is a command and its variables."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(command, env=env)) for command, env in commands]
        return [finish(process) for process in processes]
