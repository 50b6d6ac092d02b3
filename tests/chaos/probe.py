"""The workers' half of the harness: they say where they are, and wait there until they are answered."""

import functools
import json
import os
import socket
import time

from gradwire.collectives import world
from gradwire.collectives.negotiation.engine import GroupEngine
from gradwire.optim import slices
from gradwire.optim.buckets import Averaging
from gradwire.state.checkpoint import background
from gradwire.state.elastic import recovery
from gradwire.state.elastic.commits import Commits
from tests.support.jobs import wait_until

_PATIENCE_S = 600


def sleep_for_ever():
    time.sleep(1e6)


class Probe:
    """A socket file reaches the harness from every namespace host, even from one that is cut off."""

    def __init__(self, path, *, sees_collectives):
        self.step, self.is_last_save = None, False
        self._path = str(path)
        self._wrap(Averaging, "whole", before="allreduce")
        self._wrap(Averaging, "sliced", before="reduce-scatter")
        self._wrap(slices, "_gather", before="sharded update")
        if sees_collectives:
            self._wrap(GroupEngine, "_execute", before="collective")
        self._wrap(background, "_logged", before="background save")
        self._wrap(Commits, "_exchange", before="commit")
        self._wrap(Commits, "_confirm", before="commit ready", after="commit confirmed")
        self._wrap(Commits, "_keep", before="commit copy")
        self._wrap(recovery, "_agree", before="recovery")
        self._wrap(recovery, "_hand_over", before="handover")
        self._wrap(recovery, "_restore", before="restore")

    def reach(self, phase, detail=None):
        settings = world.current().settings  # gw.rank() would hold a spare up here
        phase = "last save" if phase == "background save" and self.is_last_save else phase
        point = [phase, self.step, settings.rank, settings.workers, settings.generation, os.getpid(), detail]
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(_PATIENCE_S)
            line.connect(self._path)
            line.sendall(json.dumps(point).encode() + b"\n")
            order = line.recv(64).decode()
        if order == "raise":
            raise ArithmeticError(f"a planted bug at step {self.step}")
        if order == "sleep":
            sleep_for_ever()
        if order:
            wait_until(lambda: getattr(world.current().member, order), order, _PATIENCE_S)

    def _wrap(self, owner, name, before, after=None):
        original = getattr(owner, name)

        @functools.wraps(original)
        def probed(*args, **kwargs):
            self.reach(before)
            result = original(*args, **kwargs)
            if after:
                self.reach(after)
            return result

        setattr(owner, name, probed)
