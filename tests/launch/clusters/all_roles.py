"""The one script that runs under every engine. It needs a server and a feeder, and reports what it saw."""

import json
import os
import socket
import sys

import torch

import gradwire as gw


class Numbers:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, os.environ.get("GRADWIRE_ROLE", "")


gw.init()
store = gw.kv.create("dist_sync")
store.init("weight", torch.zeros(3))
store.push("weight", torch.full([3], gw.rank() + 1.0))
pulled = torch.empty(3)
store.pull("weight", out=pulled)

total, makers = torch.zeros(()), set()
for numbers, roles in gw.Feed(Numbers(), global_batch_size=6):
    total += numbers.sum()
    makers.update(roles)

report = {
    "rank": gw.rank(),
    "local_rank": gw.local_rank(),
    "host": socket.gethostname(),
    "pulled": pulled.tolist(),
    "total": gw.allreduce(total, op="sum").item(),
    "makers": sorted(makers),
}
gw.init_process_group()
torch.distributed.all_reduce(counted := torch.ones(1))
sent = torch.distributed.isend(counted, (gw.rank() + 1) % gw.size())
torch.distributed.recv(received := torch.empty(1))
assert sent.wait() and received == gw.size()
torch.distributed.destroy_process_group()
if "--beside-others" in sys.argv:
    torch.distributed.init_process_group("gloo", sys.argv[2], rank=gw.rank(), world_size=gw.size())
    torch.distributed.all_reduce(total)
    report["total"] = (gw.allreduce(total).item() + report["total"]) / 2
    import horovod.torch as hvd

    hvd.init()
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size() == gw.size() and hvd.rank() == gw.rank()
    torch.distributed.destroy_process_group()
os.write(1, f"REPORT {json.dumps(report)}\n".encode())
