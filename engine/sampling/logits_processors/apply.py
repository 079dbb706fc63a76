"""Running a step's shapers, and making their edits in a few calls for the whole batch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....core.utils.errors import RequestError, as_request_error
from ....core.utils.logs import request_log_context
from ....kernels.interface import Kernels
from ....kernels.streams import to_device
from ...types.heartbeat import Heartbeat
from ...types.logits_processor import LogitsProcessorList
from ...types.logits_update import BANNED, Adjustment, LogitsUpdate, Offer
from ...types.sequence import Sequence


def collect_edits(
    sequences: dict[int, Sequence], vocab_size: int, pulse: Heartbeat
) -> LogitsUpdate:
    """`sequences` are by line. A shaper that fails takes only its own job with it."""
    edits = LogitsUpdate(vocab_size)
    for line, sequence in sequences.items():
        edits.line, job = line, sequence.job
        if job.failure:
            continue
        pulse.num_beats += 1
        try:
            if sequence.shaping is None:
                ready = None if sequence.is_stem else job.caught_up.pop(sequence.index, None)
                sequence.shaping = (
                    ready or LogitsProcessorList(job.shapers, sequence.prompt_len).fork()
                )
            sequence.shaping.edit(sequence.token_ids, edits)
        except Exception as error:
            job.failure = as_request_error(error, job.request_id)
    return edits


def apply_edits(
    kernels: Kernels,
    logits: Tensor,
    edits: LogitsUpdate,
    sequences: dict[int, Sequence],
    pulse: Heartbeat,
) -> None:
    """In place, on float32. Every op is exact or works element by element."""
    device = logits.device
    _add_dense(logits, edits.dense_biases)
    for adjustments in (edits.biases, edits.penalties):
        if adjustments:
            _adjust(logits, adjustments)
    if edits.banned_cells:
        cells = to_device(np.frombuffer(edits.banned_cells, np.int64), np.int64, device)
        logits.view(-1).index_fill_(0, cells, BANNED)
    for line, function in edits.functions.items():
        pulse.num_beats += 1
        try:
            with request_log_context(sequences[line].job.request_id):
                function(logits[line])
            logits[line].nan_to_num_(BANNED, -BANNED, BANNED)
        except RequestError as error:
            sequences[line].job.failure = error
    if edits.masks:
        masks = np.frombuffer(b"".join(edits.masks.values()), np.int32)
        lines = to_device(list(edits.masks), np.int32, device)
        kernels.mask(logits, lines, to_device(masks, np.int32, device).view(len(lines), -1))
    for line, offer in edits.offers.items():
        _offer(kernels, logits[line : line + 1], offer)


def _offer(kernels: Kernels, logits: Tensor, offer: Offer) -> None:
    own = logits[:, offer.token_id].clone()
    token_ids = to_device([offer.token_id], np.int32, logits.device)
    log_prob = kernels.log_probs(logits / offer.temperature, token_ids)
    logits.masked_fill_((log_prob >= offer.least_log_prob) & (own > BANNED), -torch.inf)
    logits[:, offer.token_id] = own


def _add_dense(logits: Tensor, biases: dict[int, NDArray[np.float32]]) -> None:
    sent: dict[int, Tensor] = {}  # a request's sequences all have one array
    for line, bias in biases.items():
        if id(bias) not in sent:
            sent[id(bias)] = to_device(bias, np.float32, logits.device)
        logits[line].add_(sent[id(bias)]).clamp_(BANNED, -BANNED)


def _adjust(logits: Tensor, adjustments: list[Adjustment]) -> None:
    lines, token_ids, offsets, factors = zip(*adjustments, strict=True)
    sizes, device = list(map(len, token_ids)), logits.device
    starts = np.repeat(np.array(lines) * logits.shape[1], sizes)
    cells = to_device(starts + np.concatenate(token_ids), np.int64, device)
    values = logits.view(-1).index_select(0, cells)
    if any(factor != 1 for factor in factors):
        factor = to_device(np.repeat(factors, sizes), np.float32, device)
        values = torch.where(values < 0, values * factor, values / factor)
    values += to_device(np.concatenate(offsets), np.float32, device)
    logits.view(-1).index_copy_(0, cells, values.clamp_(BANNED, -BANNED))
