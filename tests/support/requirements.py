"""What a test needs from outside. Users get a skip with the reason; CI gets a failure."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("GRADWIRE_TOOLS", ROOT / ".tools"))
SYSTEM_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def missing(reason):
    """End the test for want of something that `.ci/run` provides."""
    if os.environ.get("GRADWIRE_TEST_STRICT"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require_program(name, remedy):
    """The path of a program, from the folder that `.ci/setup` installs into or from the system's."""
    path = shutil.which(name, path=f"{TOOLS / 'bin'}:{SYSTEM_PATH}")
    return path or missing(f"needs the program {name}: {remedy}")


def require_data(name):
    """The folder of a real data set."""
    root = os.environ.get("GRADWIRE_DATA")
    if not root or not Path(root, name).exists():
        missing(f"needs real data: set GRADWIRE_DATA to a folder that holds {name}/")
    return Path(root, name).resolve()
