"""Turning the hidden states of a prompt's chunks into its log-probs, logits or embedding."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from splitserve.v1.inference_pb2 import POOLING_MEAN, Result

from ...core.utils.tensors import to_tensor
from ...kernels.interface import Kernels
from ...kernels.streams import to_device
from ..types.request import PromptOutputOptions
from ..types.runner import Forward
from .logprobs import compute_logprobs, on_host

LmHead = Callable[[Tensor], Tensor]
"""From hidden states to logits."""

MAX_LINES = 60  # of logits at once, however long the prompt or the chunk
_PART_BYTES = 512 << 10
_LOG_PROB_BYTES = 8


class PromptReader:
    """For one request."""

    def __init__(self, kernels: Kernels, prompt: list[int], options: PromptOutputOptions) -> None:
        self.result = Result()  # what has been read, and has not left as a part
        self._kernels = kernels
        self._prompt = prompt
        self._options = options
        self._read_until = self._size_bytes = 0
        self._sum: NDArray[np.float64] | float = 0.0

    def read(self, lm_head: LmHead, positions: range, hidden_states: Tensor) -> None:
        """It does no harm to read a position twice, as happens after a step has failed."""
        num_read = max(0, self._read_until - positions.start)
        positions, hidden_states = positions[num_read:], hidden_states[num_read:]
        if not positions:
            return
        self._read_until, options = positions.stop, self._options
        if options.hidden_states:
            for state in on_host(hidden_states):
                self.result.context_hidden_states.append(to_tensor(state))
                self._count(state.nbytes)
        if options.pooling is not None:
            self._pool(on_host(hidden_states), positions)
        if options.logits or options.log_probs:
            for start in range(0, len(positions), MAX_LINES):
                part = slice(start, start + MAX_LINES)
                self._read_logits(positions[part], lm_head(hidden_states[part]))

    def _read_logits(self, positions: range, logits: Tensor) -> None:
        if self._options.logits:
            for line in on_host(logits):
                self.result.context_logits.append(to_tensor(line))
                self._count(line.nbytes)
        first = max(positions.start + 1, self._options.first_scored)  # a line scores the next token
        scored = self._prompt[first : positions.stop + 1]
        if (options := self._options.log_probs) and scored:
            logits = logits[first - 1 - positions.start :][: len(scored)]
            token_ids = to_device(scored, np.int32, logits.device)
            forward, by_line = Forward(logits, logits), dict.fromkeys(range(len(scored)), options)
            for each in compute_logprobs(self._kernels, forward, token_ids, True, by_line)():
                self.result.prompt_log_probs.extend(each.log_probs)
                self.result.prompt_log_prob_details.extend(
                    details.log_probs for details in each.details if details.log_probs
                )
            num_each = 1 + (options.num_top or 0) + len(options.named_ids)
            self._count(len(scored) * num_each * _LOG_PROB_BYTES)

    def _pool(self, hidden_states: NDArray[np.float32], positions: range) -> None:
        if is_mean := self._options.pooling == POOLING_MEAN:
            for state in hidden_states:  # one at a time, so that the chunks make no difference
                self._sum = self._sum + state.astype(np.float64)
        if positions.stop == len(self._prompt):
            pooled = np.divide(self._sum, positions.stop) if is_mean else hidden_states[-1]
            self.result.pooled_hidden_state.extend(pooled.tolist())

    def _count(self, size_bytes: int) -> None:
        """After about so many have been added to `result`."""
        self._size_bytes += size_bytes
        if self._size_bytes >= _PART_BYTES and self._options.on_part is not None:
            part, self.result, self._size_bytes = self.result, Result(), 0
            self._options.on_part(part)
