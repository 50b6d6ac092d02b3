"""Tests run side by side, except that those marked `alone` get the machine to themselves.

The locks end with their holder, and no test outlasts its timeout, so each wait here is bounded.
"""

import fcntl
import os
import tempfile
from pathlib import Path

_FOLDER_VARIABLE = "GRADWIRE_TEST_LOCKS"


class Turns:
    def __init__(self):
        # The first process makes the folder, and pytest-xdist's workers inherit its name.
        if _FOLDER_VARIABLE not in os.environ:
            self._own_folder = tempfile.TemporaryDirectory(prefix="gradwire-locks-")
            os.environ[_FOLDER_VARIABLE] = self._own_folder.name
        folder = Path(os.environ[_FOLDER_VARIABLE])
        self._door, self._room = (os.open(folder / name, os.O_RDWR | os.O_CREAT) for name in ("door", "room"))
        self._is_inside = False

    def enter(self, *, alone):
        if self._is_inside:
            return
        # Whoever waits for an empty room holds the door, or else the others would never all be out.
        fcntl.lockf(self._door, fcntl.LOCK_EX)
        fcntl.lockf(self._room, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.lockf(self._door, fcntl.LOCK_UN)
        self._is_inside = True

    def leave(self):
        fcntl.lockf(self._room, fcntl.LOCK_UN)
        self._is_inside = False
