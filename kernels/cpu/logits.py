"""The native CPU backend's ops on logits, which come after the model and are never recorded."""

import ctypes

import torch
from torch import Tensor

from ..interface import SamplingTable
from .native import address


class CpuLogits:
    _library: ctypes.CDLL

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        token_ids = torch.empty_like(rows)
        settings = (table.temperature, table.top_k, table.top_p, table.min_p, table.noise_key)
        inputs = (rows, positions, *settings)
        self._library.sample(
            logits.data_ptr(), token_ids.data_ptr(), *logits.shape, *(x.data_ptr() for x in inputs)
        )
        return token_ids

    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        out = logits.new_empty(token_ids.shape)
        pointers = map(address, (logits, token_ids, out))
        self._library.log_probs(*pointers, *logits.shape, token_ids.shape[1:].numel())
        return out

    def rank(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
        ranks, top_ids = torch.empty_like(token_ids), token_ids.new_empty(len(logits), num_top)
        pointers = map(address, (logits, token_ids, ranks, top_ids))
        self._library.rank_tokens(*pointers, *logits.shape, num_top)
        return ranks, top_ids

    def mask(self, logits: Tensor, lines: Tensor, masks: Tensor) -> None:
        pointers = map(address, (logits, lines, masks))
        self._library.mask_logits(*pointers, len(lines), logits.shape[1])
