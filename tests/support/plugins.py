"""Logits processors, which the shared fleets find through their entry point."""

import time

__all__ = ["broken", "even", "recite", "slow"]

EOS, CARET, DOLLAR = 256, 61, 3  # in the tiny tokenizer


def even(prompt, output, logits):
    logits[1::2] = -float("inf")


def slow(prompt, output, logits):
    time.sleep(0.02)


def broken(prompt, output, logits):
    return logits / (3 - len(output)) ** -1


def recite(prompt, output, logits):
    """Says what the prompt has between ^ and $."""
    start = prompt.index(CARET) + 1
    logits[[*prompt[start : prompt.index(DOLLAR, start)], EOS][len(output)]] = 1000
