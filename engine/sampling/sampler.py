"""From a step's logits to its tokens. A step with no special sequence goes straight through."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Kernels, SamplingTable
from ...kernels.streams import to_device
from ..runner.row_state import sampling_table
from ..types.heartbeat import Heartbeat
from ..types.sampler_output import SamplerOutput
from ..types.scheduler_output import Forward
from ..types.sequence import Sequence
from .logits_processors.apply import apply_edits, collect_edits
from .logprobs import describe


@dataclass(slots=True)
class PendingSamples:
    """A step's tokens, on their way from the device."""

    token_ids: Tensor
    wait: Callable[[], list[SamplerOutput]]


class Sampler:
    def __init__(self, kernels: Kernels, table: SamplingTable, pulse: Heartbeat) -> None:
        self._pulse = pulse
        self._kernels = kernels
        self._table = table
        self._scratch = torch.empty(0, device=kernels.device)

    def sample(
        self,
        forward: Forward,
        rows: Tensor,
        positions: Tensor,
        wants_log_probs: bool,
        special: dict[int, Sequence],
    ) -> PendingSamples:
        """`special` is by line. Log-probs and logits are the model's own, before any shaping."""
        kernels, shaped = self._kernels, forward.logits
        if special:
            is_read = wants_log_probs or any(s.job.wanted for s in special.values())
            shaped = self._shape(forward.logits, rows, special, keeps_original=is_read)
        token_ids = kernels.sample(shaped, self._table, rows, positions)
        stems = {line: s for line, s in special.items() if s.job.search or _fans_out(s)}
        wanted = {
            line: s.job.wanted for line, s in special.items() if s.job.wanted and line not in stems
        }
        wait = describe(kernels, forward, token_ids, wants_log_probs, wanted)
        if not stems:
            return PendingSamples(token_ids, wait)
        rivals = {line: self._rivals(s, line, forward, shaped) for line, s in stems.items()}
        return PendingSamples(
            token_ids, lambda: [rivals.get(line, each) for line, each in enumerate(wait())]
        )

    def _shape(
        self, logits: Tensor, rows: Tensor, special: dict[int, Sequence], keeps_original: bool
    ) -> Tensor:
        shaping = {line: s for line, s in special.items() if s.job.shapers}
        beams = [line for line, s in special.items() if s.job.search]
        if not shaping and not beams:
            return logits
        original = logits
        if keeps_original or logits.dtype != torch.float32:
            # A GPU's allocator has a cache, from which the next forward pass can take it too.
            scratch = self._scratch if logits.is_cpu else self._scratch.new_empty(0)
            logits = scratch.resize_(logits.shape).copy_(logits)
        for line in beams:  # a search shapes log-probs, as transformers does
            top, top_id = original[line : line + 1].max(dim=1)
            log_prob = self._kernels.log_probs(original[line : line + 1], top_id.int())
            logits[line].sub_(top).add_(log_prob)
        edits = collect_edits(shaping, logits.shape[1], self._pulse)
        apply_edits(self._kernels, logits, edits, shaping, self._pulse)
        if edits.top_p:
            lines = to_device(list(edits.top_p), np.int64, logits.device)
            values = to_device(list(edits.top_p.values()), np.float32, logits.device)
            self._table.top_p[rows[lines]] = values
        return logits

    def _rivals(self, stem: Sequence, line: int, forward: Forward, shaped: Tensor) -> SamplerOutput:
        """A beam's best next tokens, or the first token of each of n sequences. It waits."""
        job, kernels, device = stem.job, self._kernels, shaped.device
        shaped, logits = shaped[line : line + 1], forward.logits[line : line + 1]
        if job.search is not None:
            count = min(job.search.num_rivals(stem), shaped.shape[1])
            ids = kernels.rank(shaped, to_device([0], np.int32, device), count)[1][0]
            rivals = SamplerOutput(ids.tolist(), scores=shaped[0, ids].tolist())
        else:
            count = job.num_sequences
            table = sampling_table([(job.sampling, index) for index in range(count)], device)
            rows = torch.arange(count, dtype=torch.int32, device=device)
            positions = torch.full_like(rows, len(stem.token_ids))
            ids = kernels.sample(shaped.repeat(count, 1), table, rows, positions)
            rivals = SamplerOutput(ids.tolist())
        if job.wants_log_probs:
            rivals.log_probs = kernels.log_probs(logits, ids[None])[0].tolist()
        if job.wanted:
            each = Forward(logits.repeat(count, 1), forward.hidden_states[line].expand(count, -1))
            samples = describe(kernels, each, ids, False, dict.fromkeys(range(count), job.wanted))()
            rivals.details = [sample.details[0] for sample in samples]
        return rivals


def _fans_out(sequence: Sequence) -> bool:
    return sequence.is_stem and sequence.job.num_sequences > 1
