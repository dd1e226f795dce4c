"""Provokes CPython's bug 106905: a thread fails if another parses code while it does."""

import ast
import gc
import sys
from concurrent.futures import ThreadPoolExecutor, wait


def overlapping(function):
    """Call the function, and again in a thread from within any `ast.parse`. Return the results."""
    others = []

    def overlap(*_):
        if not others and sys._getframe(1).f_code is ast.parse.__code__:
            others.append(pool.submit(function))
            wait(others, timeout=0.5)

    thresholds = gc.get_threshold()
    with ThreadPoolExecutor(1) as pool:
        gc.set_threshold(3, 10**6, 10**6)
        gc.callbacks.append(overlap)
        try:
            first = function()
        finally:
            gc.callbacks.remove(overlap)
            gc.set_threshold(*thresholds)
    return [first, *(other.result() for other in others)]
