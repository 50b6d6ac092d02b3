"""Real shard services and keepers in this process, with one worker, and a membership that the test runs."""

from dataclasses import replace

import numpy as np

from gradwire.job import Role, Settings
from gradwire.kv.client.client import Client
from gradwire.kv.client.connections import RemoteLink
from gradwire.kv.protocol import Mode
from gradwire.kv.server.service import ShardService
from gradwire.kv.table import contents
from gradwire.membership import MemberRecord

STORE = (0, 0)


class StandInMember:
    def __init__(self, cluster, settings):
        self.settings, self._cluster = settings, cluster

    @property
    def generation(self):
        return self.settings.generation

    @property
    def disruption(self):
        return self._cluster.disruption

    def put(self, key, value):
        self._cluster.values[key] = value

    def get_address(self, key, owner):
        return self._cluster.values[key]

    def members(self, role):
        return [MemberRecord(role, rank, "host", 0) for rank in range(self.settings.servers)]

    def departure(self, role, rank):
        return None

    def subscribe(self, *arguments):
        return lambda: None

    on_generation = subscribe


class Cluster:
    """Its servers can also change in number and rank, as only workers that hold shards really do."""

    def __init__(self, shards, replicas, *, synchronous=True, **options):
        self.values, self.disruption = {}, None
        self._settings = Settings(servers=shards, replicas=replicas, elastic=True, **options)
        self._mode = Mode(synchronous)
        self.servers = [self._start(rank) for rank in range(shards)]
        self.client = Client(self._open_links, 0, self._mode)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        for rank in range(len(self.servers)):
            self.kill(rank)

    def kill(self, rank):
        self.disruption = f"server {rank} was killed"
        if server := self.servers[rank]:
            server[1].close()
            server[1].retire()
            self.servers[rank] = None

    def regroup(self, shards=None):
        """Lost servers are replaced in place. With `shards`, the rest close up, and new ones go last."""
        self.client.detach("regrouping")
        if shards is not None:
            self.servers = [*filter(None, self.servers), *[None] * shards][:shards]
        generation = self._settings.generation + 1
        self._settings = replace(self._settings, generation=generation, servers=len(self.servers))
        for rank, server in enumerate(self.servers):
            if server is None:
                self.servers[rank] = self._start(rank)
                continue
            member, service = server
            member.settings = replace(self._settings, role=Role.SERVER, rank=rank)
            service.advance()
            service._announce()
        self.disruption = None
        self.client.attach(self._open_links, 0)

    def recover(self, number, shards=None):
        self.regroup(shards)
        return self.client.roll_back(number)

    def shard(self, rank):
        return self.servers[rank][1]._stores[STORE].shard

    def copies(self, rank):
        return dict(self.servers[rank][1]._keeper._copies.get(STORE, {}))

    def snapshot(self):
        self.client.settle(list(self.client.placements))
        return snapshot([self.shard(rank) for rank in range(len(self.servers))])

    def _start(self, rank):
        member = StandInMember(self, replace(self._settings, role=Role.SERVER, rank=rank))
        return member, ShardService(member)

    def _open_links(self, purpose):
        member, ranks = StandInMember(self, self._settings), range(len(self.servers))
        return [
            RemoteLink(member, Role.SERVER, r, STORE, self._mode, is_main=purpose == "main") for r in ranks
        ]


def snapshot(shards):
    """Each key's progress, and every row's weights and state by id, however they are divided."""
    found = {}
    for shard in shards:
        entries, arrays = contents.export(shard.tables)
        for i, entry in enumerate(entries):
            found.setdefault(entry["key"], set()).add((entry["kernel"], entry["steps"]))
            if "tally" in entry:
                found[entry["key"], "tally", shard.index] = entry["tally"]
            ids = arrays[f"{i}.ids"] if entry["start"] is None else entry["start"] + np.arange(entry["rows"])
            fields = [
                name for name in arrays if name.startswith((f"{i}.weight", f"{i}.state", f"{i}.history"))
            ]
            for slot, row in enumerate(ids.tolist()):
                assert (entry["key"], row) not in found
                found[entry["key"], row] = [arrays[name][slot].tobytes() for name in fields]
    return found
