"""Scenarios recorded from MXNet 1.9.1."""

import json
import os
from pathlib import Path

import pytest
import torch

import gradwire as gw
from tests.kv.conftest import pool_of
from tests.kv.helpers import rows_tensor, splitting_at
from tests.support.requirements import missing


@pytest.fixture(scope="module")
def vectors():
    folder = os.environ.get("GRADWIRE_KV_VECTORS")
    if not folder or not Path(folder, "vectors.json").exists():
        missing("needs MXNet's recorded results: set GRADWIRE_KV_VECTORS to the folder with vectors.json")
    return json.loads(Path(folder, "vectors.json").read_text())


def tensor(value):
    if isinstance(value, dict):
        return rows_tensor(value["shape"], value["rows"], value["data"])
    return torch.tensor(value, dtype=torch.float32)


def replay(scenario, tolerances):
    store = gw.kv.create(scenario["store"])
    params = trainer = None

    def expect(got, wanted):
        for one, other in zip(got, map(tensor, wanted), strict=True):
            if other.is_sparse:
                assert one.indices().tolist() == other._indices().tolist()
                one, other = one.values(), other._values()
            torch.testing.assert_close(one, other, **tolerances)

    for step in scenario["ranks"][store.rank]:
        op, keys = step["op"], step.get("keys")
        outs = [torch.empty_like(tensor(e)) for e in step["expect"]] if keys and "expect" in step else None
        if op in ("init", "broadcast"):
            getattr(store, op)(keys, list(map(tensor, step["values"])), *[outs] * (op == "broadcast"))
        elif op in ("push", "pushpull"):
            values = [list(map(tensor, devices)) for devices in step["values"]]
            getattr(store, op)(keys, values, *[outs] * (op == "pushpull"))
        elif op == "pull":
            store.pull(keys, outs)
        elif op == "row_sparse_pull":
            expect(
                [store.row_sparse_pull(step["key"], row_ids=torch.tensor(step["row_ids"]))], [step["expect"]]
            )
        elif op == "set_optimizer":
            store.set_optimizer(gw.kv.optimizer(step["name"], **step["params"]))
        elif op == "set_gradient_compression":
            store.set_gradient_compression(step["params"])
        elif op == "trainer":
            params = [torch.nn.Parameter(tensor(weight)) for weight in step["weights"]]
            where = step["update_on_kvstore"]
            trainer = gw.kv.Trainer(params, step["name"], step["params"], store, update_on_kvstore=where)
        elif op == "set_learning_rate":
            trainer.set_learning_rate(step["lr"])
        else:
            for param, devices in zip(params, step.get("grads", ()), strict=False):
                param.grad = sum(map(tensor, devices))
            getattr(trainer, op)(*[step.get("batch_size")] * (op != "allreduce_grads"))
            outs = [param.grad if op == "allreduce_grads" else param.detach() for param in params]
        if outs is not None:
            expect(outs, step["expect"])


def failures(vectors, scenarios):
    failed = {}
    for scenario in scenarios:
        try:
            with splitting_at(scenario.get("bigarray_bound")):
                replay(scenario, {"rtol": vectors["rtol"], "atol": vectors["atol"]})
        except AssertionError as error:
            failed[scenario["name"]] = str(error)
    return failed


def test_one_process_scenarios_pass_except_those_of_mxnets_nag_quirk(vectors):
    scenarios = [scenario for scenario in vectors["scenarios"] if not scenario["servers"]]
    quirks = {scenario["name"] for scenario in scenarios if "quirk" in scenario}
    assert (len(scenarios), len(quirks)) == (82, 3)
    assert failures(vectors, scenarios).keys() == quirks


@pytest.mark.parametrize("layout", ["one server", "three servers over tcp"])
@pytest.mark.slow
def test_cluster_scenarios_pass(vectors, layout):
    scenarios = [scenario for scenario in vectors["scenarios"] if scenario["servers"]]
    assert len(scenarios) == 8
    assert pool_of(layout).run(failures, vectors | {"scenarios": None}, scenarios) == [{}, {}]
