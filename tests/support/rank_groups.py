"""Workers with several ranks, and what transformers says that they should answer."""

import contextlib

import psutil
import pytest
import torch
import variants
from fleets import Worker, context_only, generation_only

SMALL = ("dtype=float32", "kv_cache_config.max_tokens=4096", "max_num_tokens=64")


@contextlib.contextmanager
def workers_of(folder, **layouts):
    """Each by its name. They start together, and each can take either phase."""
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker("mixed", folder, *SMALL, *sets))
            for name, sets in layouts.items()
        }
        yield {name: worker.ready() for name, worker in workers.items()}


def hand_off(context, generation, request):
    params = context.generate(context_only(request)).context_phase_params
    return generation.generate(generation_only(request, params))


def assert_greedy(folder, prompt, result):
    output = result.output_token_ids[:]
    logits = variants.their_logits(folder, (*prompt, *output))[len(prompt) - 1 : -1]
    log_probs, token_ids = torch.log_softmax(logits, dim=-1).max(dim=-1)
    assert output == token_ids.tolist()
    assert result.log_probs[:] == pytest.approx(log_probs.tolist(), abs=1e-4)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
