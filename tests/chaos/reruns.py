"""One job with all three roles is stopped, killed and ended by a bug, and resumes each time.

Its five launches are too slow for the suite: run `pytest tests/chaos/reruns.py`.
"""

import signal

from tests.chaos.harness import prepare
from tests.chaos.plan import Shape
from tests.chaos.run import Run, require_identical

EPOCHS = 4


def test_the_same_command_ends_with_the_same_bits(tmp_path):
    reference = prepare(tmp_path / "undisturbed", Shape(), EPOCHS).finish()

    def rerun(step, deed, status):
        def on_point(run, point):
            return (
                deed(run.launcher) if (point.phase, point.step, point.rank) == ("forward", step, 1) else None
            )

        options = ["-n", 2, "--servers", 2, "--feeders", 1, "--max-restarts", 9]
        return Run(tmp_path / "job", options, ["--epochs", EPOCHS], on_point=on_point).finish(status)

    def stop(launcher):
        launcher.terminate()
        return "stop_requested"

    rerun(1, stop, 75)
    killed = rerun(12, lambda launcher: launcher.kill(), -signal.SIGKILL)
    assert killed.steps()[0].step == 2
    buggy = rerun(16, lambda _: "raise", 1)
    assert buggy.steps()[0].step == 10
    assert buggy.log.endswith("ArithmeticError: a planted bug at step 16\n"), buggy.log
    assert len({point.pid for point in buggy.steps()}) == 3, "one replacement shows that the bug repeats"
    require_identical(rerun(None, None, 0), reference)
