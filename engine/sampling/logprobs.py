"""Reading log-probs, ranks and tensors for tokens from the model's own logits."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.v1.inference_pb2 import LogProbDetails

from ...core.utils.tensors import to_tensor
from ...kernels.interface import Kernels
from ...kernels.streams import to_device, to_host
from ..types.runner import Forward
from ..types.sampler_output import OutputOptions, SamplerOutput, TokenLogprobs


def compute_logprobs(
    kernels: Kernels,
    forward: Forward,
    token_ids: Tensor,
    wants_log_probs: bool,
    options: Mapping[int, OutputOptions],
) -> Callable[[], list[SamplerOutput]]:
    """Start on each line's token. The result waits for the device, and returns one for each line.

    Only lines that want whole tensors wait for it now.
    """
    logits = forward.logits
    ranked = {line: each for line, each in options.items() if each.num_top is not None}
    fetch_ranked = _rank(kernels, logits, token_ids, ranked)
    tensors = [token_ids]
    if wants_log_probs and len(ranked) < len(logits):
        tensors.append(kernels.log_probs(logits, token_ids))
    fetch = to_host(tensors)
    copies = {
        line: (
            to_tensor(on_host(logits[line])) if each.logits else None,
            to_tensor(on_host(forward.hidden_states[line])) if each.hidden_state else None,
        )
        for line, each in options.items()
    }

    def wait() -> list[SamplerOutput]:
        ids, *log_probs = fetch()
        if log_probs:
            samples = [SamplerOutput([t], [p]) for t, p in zip(ids, log_probs[0], strict=True)]
        else:
            samples = [SamplerOutput([token_id]) for token_id in ids]
        ranked_lines = fetch_ranked()
        for line, tensors in copies.items():
            details = None
            if line in ranked_lines:
                log_prob, details = ranked_lines[line]
                samples[line].log_probs = [log_prob]
            samples[line].details = [TokenLogprobs(details, *tensors)]
        return samples

    return wait


def on_host(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().cpu().numpy()


def _rank(
    kernels: Kernels, logits: Tensor, token_ids: Tensor, options: Mapping[int, OutputOptions]
) -> Callable[[], dict[int, tuple[float, LogProbDetails]]]:
    """Start on the log-probs and details of these lines, which are in order."""
    if not options:
        return dict
    if len(options) < len(logits):
        lines = to_device(list(options), np.int64, logits.device)
        logits, token_ids = logits[lines], token_ids[lines]
    num_top = max(each.num_top or 0 for each in options.values())
    named_ids = np.zeros((len(options), max(len(w.named_ids) for w in options.values())), np.int32)
    for row, each in zip(named_ids, options.values(), strict=True):
        row[: len(each.named_ids)] = each.named_ids
    ranks, top_ids = kernels.rank(logits, token_ids, num_top)
    columns = [token_ids[:, None], top_ids, to_device(named_ids, np.int32, logits.device)]
    fetch = to_host([kernels.log_probs(logits, torch.cat(columns, dim=1)), ranks, top_ids])

    def wait() -> dict[int, tuple[float, LogProbDetails]]:
        ranked_lines = {}
        for (line, each), log_probs, rank, top in zip(options.items(), *fetch(), strict=True):
            details = LogProbDetails(
                rank=rank,
                top_token_ids=top[: each.num_top],
                top_log_probs=log_probs[1:][: each.num_top],
                named_log_probs=log_probs[1 + num_top :][: len(each.named_ids)],
            )
            ranked_lines[line] = (log_probs[0], details)
        return ranked_lines

    return wait
