import sys

from gradwire.runtime.context import Context, Stage
from tests.support.jobs import run_command, write_script

PRELUDE = """
        import os, sys
        from functools import partial
        from gradwire.runtime.context import Stage, context
        say = lambda *words: partial(print, *words, flush=True)
"""


def run(tmp_path, source):
    return run_command([sys.executable, write_script(tmp_path, PRELUDE + source)])


def test_a_process_ends_stage_by_stage_whatever_the_order_of_its_start(tmp_path):
    source = """
        for stage in sorted(Stage, key=str):
            context.on_exit(stage, say(stage.name))
        context.on_exit(Stage.FEEDS, lambda: 1 / 0)
        for twice in [say("added last")] * 2:
            context.on_exit(Stage.STORES, twice)
        context.on_exit(Stage.SAVES, cancelled := say("cancelled"))
        context.cancel_on_exit(cancelled)
    """
    outcome = run(tmp_path, source)
    expected = [stage.name for stage in Stage]
    expected.insert(expected.index("STORES"), "added last")
    assert outcome.stdout.splitlines() == expected and "ZeroDivisionError" in outcome.stderr


def test_a_crash_is_printed_and_passed_on_before_the_exit(tmp_path):
    source = """
        context.on_exit(Stage.SAVES, say("exit"))
        context.on_crash(Stage.MEMBERSHIP, say("leave"))
        context.on_crash(Stage.RECORDS, say("flush"))
        raise ValueError("bad")
    """
    outcome = run(tmp_path, source)
    assert outcome.stdout.splitlines() == ["flush bad", "leave bad", "exit"]
    assert outcome.status == 1 and outcome.stderr.endswith("ValueError: bad\n")


def test_a_forked_child_does_not_end_what_is_its_parents(tmp_path):
    source = """
        context.on_exit(Stage.STORES, say("parent's exit"))
        context.on_crash(Stage.RECORDS, say("parent's crash"))
        context.on_fork(say("forked"))
        if not os.fork():
            context.on_exit(Stage.STORES, say("child's exit"))
            raise ValueError
        os.wait()
    """
    assert run(tmp_path, source).stdout.splitlines() == ["forked", "child's exit", "parent's exit"]


def test_a_context_has_one_part_of_each_kind():
    context = Context()
    assert context.part(list) is context.part(list) is not Context().part(list)
