"""Helpers with which a test's `fault` patches a worker."""

import importlib.machinery
import os
import signal
import sys
import time
from pathlib import Path

_patches = {}


class _Finder:
    """Applies a module's patches as soon as it is imported."""

    def find_spec(self, name, path, target=None):
        if name not in _patches:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            for patch in _patches[name]:
                patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _Finder())


def around(target):
    """Decorates `f(original, *arguments)`, which replaces "module:Class.function" once that is imported."""
    module_name, _, path = target.partition(":")

    def decorate(replacement):
        def patch(owner):
            *owners, name = path.split(".")
            for each in owners:
                owner = getattr(owner, each)
            original = getattr(owner, name)
            setattr(owner, name, lambda *arguments, **named: replacement(original, *arguments, **named))

        _patches.setdefault(module_name, []).append(patch)

    return decorate


def before(target, action):
    """Calls `action()` before each call of "module:Class.function"."""

    @around(target)
    def _(original, *arguments, **named):
        action()
        return original(*arguments, **named)


def at_step(steps, action):
    """Calls `action(stepper)` inside the forward and backward pass of each of these steps."""

    @around("lmkiln.training.step:Stepper._gradients")
    def _(original, stepper, batch, step):
        if step in steps:
            action(stepper)
        return original(stepper, batch, step)


def rank():
    import torch.distributed

    return torch.distributed.get_rank()


def first_time(name="happened"):
    """Returns True once, across all the workers of a test."""
    marker = Path(f".{name}")
    if marker.exists():
        return False
    marker.touch()
    return True


def kill(name="SIGKILL"):
    os.kill(os.getpid(), getattr(signal, name, signal.SIGABRT))


def signal_supervisor(name):
    os.kill(os.getppid(), getattr(signal, name))
    time.sleep(1)


def hang():
    time.sleep(3600)
