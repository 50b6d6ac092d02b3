"""Runs first in each Python that a test starts, and spares it a third of what importing torch costs.

That third is the garbage collector walking over torch's objects, during the import and again at the exit.
"""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)  # first in, so it runs after every other exit handler
