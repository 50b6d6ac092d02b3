"""Runs a program in a job and alone, and judges the outcome."""

import gc
import logging
import logging.handlers
import re
import signal
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

import gradwire as gw
from tests.programs import alone, distributed
from tests.programs.program import JOBS, make_sensible
from tests.support.pool import shared_pool

DEADLINE_S = 60  # a worker's first programs also import and compile
# The sweep checks programs in several threads. A pool runs one at a time, and so does this process.
_JOB_LOCKS, _OWN_LOCK = {job: threading.Lock() for job in JOBS}, threading.Lock()


class Excuse(NamedTuple):
    """Why a program need not equal one process. It holds only for programs to which it `applies`."""

    name: str
    message: str
    applies: Callable


# A `gw.Error` with this message, on every rank.
REFUSALS = [
    Excuse(
        "torch's clipping cannot see sharded gradients",
        r"optimizer\.clip_grad_norm_",
        lambda p: p.shard and p.clip == "torch's",
    ),
    Excuse(
        "a rank of weight 0 has samples in the batch statistics",
        r"SyncBatchNorm.*weighs 0",
        lambda p: p.norm and p.weighted,
    ),
]
# A warning with this message, on a rank that can tell. The others cannot without another round trip.
WARNINGS = [
    Excuse(
        "feed= cannot count what collate_fn drops",
        r"collate_fn.*weighted",
        lambda p: p.drops and not p.weighted,
    ),
]


class Verdict(NamedTuple):
    kind: str  # "equal", "refused", "warned" or "wrong"
    reason: str = ""


class _Outcome(NamedTuple):
    found: dict
    warnings: list
    error: str = ""
    is_refusal: bool = False
    raised_at: tuple | None = None  # the lines of the stack, unless the rank hung or died


class Hang(BaseException):
    pass


def check(program, train=distributed.train, deadline_s=DEADLINE_S):
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="gradwire-program-") as folder:
        for is_resuming, job in enumerate(filter(None, [program.job, program.resume_as])):
            ranks = _on_workers(job, train, program, folder, is_resuming, deadline_s)
            if any(each.error for each in ranks):
                return _judge_errors(program, ranks)
            outcomes += ranks
    with _OWN_LOCK:
        difference = _first_difference(program, outcomes)
    if not difference:
        return Verdict("equal")
    for excuse in WARNINGS:
        heard = (re.search(excuse.message, text) for each in outcomes for text in each.warnings)
        if excuse.applies(program) and any(heard):
            return Verdict("warned", excuse.name)
    return Verdict("wrong", difference)


def shrink(program, check=check):
    """A program that is wrong too, and from which no single option can be taken."""
    for name in reversed(program.in_use()):
        simpler = make_sensible(program.without(name))
        if simpler != program and check(simpler).kind == "wrong":
            program = simpler
    return program


def _on_workers(job, *arguments):
    with _OWN_LOCK:
        pool = shared_pool(*job)
    with _JOB_LOCKS[job]:
        answers = pool.outcomes(_run, *arguments)
        ranks = [each if isinstance(each, _Outcome) else _Outcome({}, [], repr(each)) for each in answers]
        is_one_error = ranks[0].raised_at is not None and len({each.raised_at for each in ranks}) == 1
        if any(each.error for each in ranks) and not is_one_error:
            pool.close()  # its workers are out of step
    return ranks


def _run(train, program, folder, is_resuming, deadline_s):
    """In each worker."""

    def hang(*_):
        raise Hang(f"no end after {deadline_s} s")

    gw.init()
    log, heard = logging.getLogger("gradwire"), logging.handlers.BufferingHandler(1000)
    heard.setLevel(logging.WARNING)
    log.addHandler(heard)
    handler = signal.signal(signal.SIGALRM, hang)
    signal.setitimer(signal.ITIMER_REAL, deadline_s)
    try:
        with warnings.catch_warnings(record=True) as warned:
            found = train(program, folder, is_resuming)
        texts = [str(each.message) for each in warned] + [each.getMessage() for each in heard.buffer]
        return _Outcome({name: value.double().numpy() for name, value in found.items()}, texts)
    except (Exception, Hang) as error:
        is_refusal = isinstance(error, gw.Error) and not isinstance(error, gw.PeerError | gw.DeadlineError)
        lines = tuple(line for _, line in traceback.walk_tb(error.__traceback__))
        return _Outcome(
            {}, [], traceback.format_exc(-6), is_refusal, None if isinstance(error, Hang) else lines
        )
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        log.removeHandler(heard)
        gc.collect(1)  # closes the program's store and feed


def _judge_errors(program, ranks):
    for excuse in REFUSALS:
        said = (each.is_refusal and re.search(excuse.message, each.error.splitlines()[-1]) for each in ranks)
        if excuse.applies(program) and all(said):
            return Verdict("refused", excuse.name)
    lines = [f"rank {rank}: {(each.error or 'no error').splitlines()[-1]}" for rank, each in enumerate(ranks)]
    return Verdict("wrong", "\n".join([*lines, next(each.error for each in ranks if each.error)]))


def _first_difference(program, outcomes):
    first_rows = outcomes[0].found.get("first rows")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a scheduler's, about steps that the scaler skipped
        expected = alone.train(program, None if first_rows is None else torch.from_numpy(first_rows).float())
    if missing := set(expected).difference(*(each.found for each in outcomes)):
        return f"no rank has {sorted(missing)}"
    # Tables are float32. A wrong weight for one sample in one step moves a parameter by about 1e-3.
    tolerance = 2e-5 if program.table else 1e-7
    last_job = outcomes[-(program.resume_as or program.job)[0] :]
    for name, want in expected.items():
        want, is_norm = want.detach().double(), name.startswith("norm in")
        values = [torch.from_numpy(each.found[name]) for each in outcomes if name in each.found]
        for have in values:
            if is_norm and not want.isfinite() and not have.isfinite():
                continue
            if not torch.allclose(have, want, rtol=tolerance, atol=tolerance):
                return f"{name} is off by {(have - want).abs().max():.3g}"
        if not is_norm and (len(values) < len(last_job) or not all(map(values[0].equal, values))):
            return f"the ranks differ in {name}"
    return None
