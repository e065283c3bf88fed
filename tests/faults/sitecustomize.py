"""Python runs this at start-up. It brings a test's fault into the worker, so the product needs no switch for it."""

import os
import sys

if "lmkiln.supervisor.worker" in sys.orig_argv:
    import injection

    exec(os.environ["FAULT"], vars(injection))
