"""Runs in every Python that a test starts.

Importing `datasets`, transformers and torch makes a million objects that live to the end, and at
the usual threshold a tenth of the tests' time goes on looking for garbage among them. Python
looks again when it exits, unless they are frozen.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
