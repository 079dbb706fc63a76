"""Logits processors, which the shared fleets find through their entry point."""

import os
import sys
import time
from pathlib import Path

__all__ = [
    "broken",
    "even",
    "hang",
    "held",
    "killer",
    "noisy",
    "quote",
    "recite",
    "slow",
    "unhurried",
]

EOS, CARET, DOLLAR = 256, 61, 3  # in the tiny tokenizer


def even(prompt, output, logits):
    logits[1::2] = -float("inf")


def slow(prompt, output, logits):
    time.sleep(0.02)


def unhurried(prompt, output, logits):
    time.sleep(0.003)


def hang(prompt, output, logits):
    """At the fifth token, for as long as the file that its worker was told of exists."""
    while len(output) == 4 and os.access(os.environ.get("HANG_WHILE", ""), os.F_OK):
        pass


def held(prompt, output, logits):
    """In the prefill, it makes the file `held` beside this one, and waits until that is gone."""
    if not output:
        (file := Path(__file__).with_name("held")).touch()
        while file.exists():
            time.sleep(0.01)


def killer(prompt, output, logits):
    if len(output) == 4:
        time.sleep(0.5)  # lets the four leave, or the next worker's would count as progress
        os._exit(1)


def broken(prompt, output, logits):
    return logits / (3 - len(output)) ** -1


def quote(prompt, output, logits):
    raise ValueError("cannot follow my 5ecret plan")


def noisy(prompt, output, logits):
    print("{from Python", file=sys.stderr)
    os.write(2, b"{from C\n")
    raise ValueError


def recite(prompt, output, logits):
    """Says what the prompt has between ^ and $."""
    time.sleep(0.001)  # or a router that is short of CPU gets the whole reply in a few pieces
    start = prompt.index(CARET) + 1
    logits[[*prompt[start : prompt.index(DOLLAR, start)], EOS][len(output)]] = 1000
