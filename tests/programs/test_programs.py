"""The quick set, and proof that the check can fail."""

import time
from dataclasses import fields, replace
from unittest.mock import patch

import pytest

import gradwire as gw
from tests.programs import distributed
from tests.programs.check import Verdict, check, shrink
from tests.programs.program import Program, draw

# Enough for every choice of every option, and the later seeds that have found a fault.
QUICK = [*range(65), 217, 235, 346, 1046, 1139, 1374, 10300, 11105]


@pytest.mark.parametrize("seed", QUICK)
def test_a_program_equals_one_process_or_is_refused(seed):
    verdict = check(program := draw(seed))
    assert verdict.kind != "wrong", f"{program}\n{verdict.reason}"


def test_the_quick_set_has_every_choice_of_every_option():
    programs = [draw(seed) for seed in QUICK]
    for option in fields(Program)[1:]:
        assert {getattr(each, option.name) for each in programs} == set(option.metadata["choices"]), (
            option.name
        )


def test_a_program_prints_as_the_code_that_builds_it():
    assert repr(Program(3, shard=True)) == "Program(seed=3, shard=True)"
    assert all(eval(repr(draw(seed))) == draw(seed) for seed in QUICK)


def overriding(owner, name, **options):
    """Trains with a fault: the script's call of `name` gets other options than it gave."""

    def train(*args):
        call = getattr(owner(), name)
        with patch.object(owner(), name, lambda *given, **named: call(*given, **named | options)):
            return distributed.train(*args)

    return train


@pytest.mark.parametrize(
    "program, fault",
    [
        (Program(2, job=(3, 0), data="feed"), overriding(lambda: gw, "DistributedOptimizer", feed=None)),
        (Program(0, table="embedding"), overriding(lambda: gw.kv, "Embedding", reduce="sum")),
        (Program(0), overriding(lambda: gw, "DistributedOptimizer", compression="fp16")),
        (Program(0), overriding(lambda: gw, "DistributedOptimizer", bucket_bytes=-1)),
    ],
    ids=["unweighted shares", "a summed table", "rounded gradients", "an unlisted error"],
)
def test_a_fault_is_found(program, fault):
    assert check(program).kind == "equal"
    assert check(program, fault).kind == "wrong"


def test_a_refusal_counts_only_for_the_programs_that_it_lists():
    def refuse(*_):
        raise gw.UsageError("use optimizer.clip_grad_norm_")

    assert check(Program(0, shard=True, clip="torch's"), refuse).kind == "refused"
    assert check(Program(0, shard=True), refuse).kind == "wrong"


def test_a_hang_is_wrong():
    verdict = check(Program(0, job=(1, 0)), lambda *_: time.sleep(60), deadline_s=0.1)
    assert verdict.kind == "wrong" and "no end after" in verdict.reason


def test_shrinking_keeps_only_the_cause():
    def judge(program):
        return Verdict("wrong" if program.shard and program.scaler else "equal")

    assert shrink(replace(draw(1), shard=True, scaler=True), judge) == Program(1, shard=True, scaler=True)
