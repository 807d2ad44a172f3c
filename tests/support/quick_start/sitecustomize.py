"""Each Python that the tests start from nothing runs this, unless pytest is given `--cold`.

A short PyTorch program spends a fifth of its time searching the library's objects for garbage: as
it imports them, and again at its exit.
"""

import atexit
import gc
import sys

gc.set_threshold(50_000)
atexit.register(lambda: "torch" in sys.modules and gc.freeze())
