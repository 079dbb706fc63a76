"""Threads for llguidance, which recurses along a chain of rules, some kilobytes for each."""

from .shared_threads import SharedThreads

_NUM_THREADS = 2
_STACK_BYTES = 512 << 20


def start_grammar_threads() -> SharedThreads:
    return SharedThreads(_NUM_THREADS, "grammar", _STACK_BYTES)
