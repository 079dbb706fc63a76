"""Reading from logits what requests want to know about tokens."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.v1.inference_pb2 import LogProbDetails

from ..core.tensors import to_tensor
from ..kernels.interface import Kernels
from ..kernels.streams import to_device, to_host
from .plan import Forward
from .sampled import Details, Sampled, Wanted


def describe(
    kernels: Kernels,
    forward: Forward,
    token_ids: Tensor,
    wants_log_probs: bool,
    wanted: Mapping[int, Wanted],
) -> Callable[[], list[Sampled]]:
    """Start on each line's token. The result waits for the device, and returns one for each line.

    Only lines that want whole tensors wait for it now.
    """
    logits = forward.logits
    ranked = {line: each for line, each in wanted.items() if each.num_top is not None}
    num_top = max((each.num_top or 0 for each in ranked.values()), default=0)
    tensors = [token_ids]
    if ranked:
        ranks, top_ids = kernels.rank(logits, token_ids, num_top)
        columns = torch.cat([token_ids[:, None], top_ids, *_named_ids(ranked, logits)], dim=1)
        tensors += [kernels.log_probs(logits, columns), ranks, top_ids]
    elif wants_log_probs:
        tensors.append(kernels.log_probs(logits, token_ids[:, None]))
    fetch = to_host(tensors)
    copies = {
        line: (
            to_tensor(on_host(logits[line])) if each.logits else None,
            to_tensor(on_host(forward.hidden_states[line])) if each.hidden_state else None,
        )
        for line, each in wanted.items()
    }

    def wait() -> list[Sampled]:
        ids, *rest = fetch()
        if rest:
            samples = [Sampled([t], p[:1]) for t, p in zip(ids, rest[0], strict=True)]
        else:
            samples = [Sampled([token_id]) for token_id in ids]
        for line, each in wanted.items():
            details = None
            if each.num_top is not None:
                log_probs, rank, top = (part[line] for part in rest)
                details = LogProbDetails(
                    rank=rank,
                    top_token_ids=top[: each.num_top],
                    top_log_probs=log_probs[1 : 1 + each.num_top],
                    named_log_probs=log_probs[1 + num_top :][: len(each.named_ids)],
                )
            samples[line].details = [Details(details, *copies[line])]
        return samples

    return wait


def on_host(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.float().cpu().numpy()


def _named_ids(wanted: Mapping[int, Wanted], logits: Tensor) -> list[Tensor]:
    """`[line, id]`, padded with zeros, if any line names some."""
    if not (width := max(len(each.named_ids) for each in wanted.values())):
        return []
    ids = np.zeros((len(logits), width), np.int32)
    for line, each in wanted.items():
        ids[line, : len(each.named_ids)] = each.named_ids
    return [to_device(ids, np.int32, logits.device)]
