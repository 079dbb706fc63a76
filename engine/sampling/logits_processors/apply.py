"""Running a step's logits processors, and applying their changes to the whole batch at once."""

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
from ...types.runner import RunnerSequence


def collect_update(
    sequences: dict[int, RunnerSequence], vocab_size: int, heartbeat: Heartbeat
) -> LogitsUpdate:
    """`sequences` are by line. A processor that fails takes only its own request with it."""
    update = LogitsUpdate(vocab_size)
    for line, sequence in sequences.items():
        if sequence.owner.failure:
            continue
        update.line = line
        heartbeat.num_beats += 1
        try:
            sequence.processors = sequence.processors or _first_processors(sequence)
            sequence.processors.process(sequence.token_ids, update)
        except Exception as error:
            sequence.owner.failure = as_request_error(error, sequence.request.request_id)
    return update


def _first_processors(sequence: RunnerSequence) -> LogitsProcessorList:
    request = sequence.request
    resumed = None if sequence.is_parent else request.resumed.get(sequence.index)
    fresh = LogitsProcessorList(list(request.logits_processors), len(request.prompt))
    return ((resumed and resumed.processors) or fresh).fork()


def apply_update(
    kernels: Kernels,
    logits: Tensor,
    update: LogitsUpdate,
    sequences: dict[int, RunnerSequence],
    heartbeat: Heartbeat,
) -> None:
    """In place, on float32. Every op is exact or works element by element."""
    device = logits.device
    _add_dense(logits, update.dense_biases)
    for adjustments in (update.biases, update.penalties):
        if adjustments:
            _adjust(logits, adjustments)
    if update.banned_cells:
        cells = to_device(np.frombuffer(update.banned_cells, np.int64), np.int64, device)
        logits.view(-1).index_fill_(0, cells, BANNED)
    for line, function in update.functions.items():
        heartbeat.num_beats += 1
        try:
            with request_log_context(sequences[line].request.request_id):
                function(logits[line])
            logits[line].nan_to_num_(BANNED, -BANNED, BANNED)
        except RequestError as error:
            sequences[line].owner.failure = error
    if update.masks:
        masks = np.frombuffer(b"".join(update.masks.values()), np.int32)
        lines = to_device(list(update.masks), np.int32, device)
        kernels.mask(logits, lines, to_device(masks, np.int32, device).view(len(lines), -1))
    for line, offer in update.offers.items():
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
