"""From a step's logits to its tokens. A step with no special sequence goes straight through."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Kernels, SamplingTable
from ...kernels.streams import to_device
from ..types.heartbeat import Heartbeat
from ..types.runner import Forward, RunnerSequence
from ..types.sampler_output import SamplerOutput
from ..types.scheduler_output import SamplingParams
from .logits_processors.apply import apply_update, collect_update
from .logprobs import compute_logprobs


@dataclass(slots=True)
class PendingSamples:
    """A step's tokens, on their way from the device."""

    token_ids: Tensor
    wait: Callable[[], list[SamplerOutput]]


class Sampler:
    def __init__(self, kernels: Kernels, table: SamplingTable, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._kernels = kernels
        self._table = table
        self._scratch = torch.empty(0, device=kernels.device)

    def sample(
        self,
        forward: Forward,
        rows: Tensor,
        positions: Tensor,
        wants_log_probs: bool,
        special: dict[int, RunnerSequence],
    ) -> PendingSamples:
        """`special` is by line. Log-probs and logits are the model's own, before processing."""
        kernels, processed = self._kernels, forward.logits
        if special:
            is_read = wants_log_probs or any(s.request.token_outputs for s in special.values())
            processed = self._process(forward.logits, rows, special, keeps_original=is_read)
        token_ids = kernels.sample(processed, self._table, rows, positions)

        parents = {i: s for i, s in special.items() if s.is_parent and s.request.has_many_sequences}
        others = ((i, s.request.token_outputs) for i, s in special.items() if i not in parents)
        options = {line: each for line, each in others if each}
        wait = compute_logprobs(kernels, forward, token_ids, wants_log_probs, options)
        if not parents:
            return PendingSamples(token_ids, wait)
        candidates = {i: self._candidates(s, i, forward, processed) for i, s in parents.items()}
        return PendingSamples(
            token_ids, lambda: [candidates.get(line, each) for line, each in enumerate(wait())]
        )

    def _process(
        self, logits: Tensor, rows: Tensor, special: dict[int, RunnerSequence], keeps_original: bool
    ) -> Tensor:
        processing = {line: s for line, s in special.items() if s.request.logits_processors}
        beams = [line for line, s in special.items() if s.request.beams]
        if not processing and not beams:
            return logits
        original = logits
        if keeps_original or logits.dtype != torch.float32:
            # A GPU's allocator has a cache, from which the next forward pass can take it too.
            scratch = self._scratch if logits.is_cpu else self._scratch.new_empty(0)
            logits = scratch.resize_(logits.shape).copy_(logits)
        for line in beams:  # beam search processes log-probs, as in transformers
            top, top_id = original[line : line + 1].max(dim=1)
            log_prob = self._kernels.log_probs(original[line : line + 1], top_id.int())
            logits[line].sub_(top).add_(log_prob)
        update = collect_update(processing, logits.shape[1], self._heartbeat)
        apply_update(self._kernels, logits, update, processing, self._heartbeat)
        if update.top_p:
            lines = to_device(list(update.top_p), np.int64, logits.device)
            values = to_device(list(update.top_p.values()), np.float32, logits.device)
            self._table.top_p[rows[lines]] = values
        return logits

    def _candidates(
        self, parent: RunnerSequence, line: int, forward: Forward, processed: Tensor
    ) -> SamplerOutput:
        """A beam's best next tokens, or the first token of each of n sequences. It waits."""
        request, kernels, device = parent.request, self._kernels, processed.device
        processed, logits = processed[line : line + 1], forward.logits[line : line + 1]
        if request.beams is not None:  # enough to fill every place, even if the best ones end
            stop_words = request.stop_words.words if request.stop_words else ()
            count = request.beams.width_at(parent.num_output_tokens)
            count = min(count + len(request.end_ids) + len(stop_words), processed.shape[1])
            ids = kernels.rank(processed, to_device([0], np.int32, device), count)[1][0]
            candidates = SamplerOutput(ids.tolist(), scores=processed[0, ids].tolist())
        else:
            count = request.num_sequences
            table = sampling_table([(request.sampling, index) for index in range(count)], device)
            rows = torch.arange(count, dtype=torch.int32, device=device)
            positions = torch.full_like(rows, len(parent.token_ids))
            ids = kernels.sample(processed.repeat(count, 1), table, rows, positions)
            candidates = SamplerOutput(ids.tolist())
        if request.wants_log_probs:
            candidates.log_probs = kernels.log_probs(logits, ids[None])[0].tolist()
        if request.token_outputs:
            each = Forward(logits.repeat(count, 1), forward.hidden_states[line].expand(count, -1))
            options = dict.fromkeys(range(count), request.token_outputs)
            samples = compute_logprobs(kernels, each, ids, False, options)()
            candidates.details = [sample.details[0] for sample in samples]
        return candidates


def sampling_table(rows: list[tuple[SamplingParams, int]], device: torch.device) -> SamplingTable:
    """From each row's settings and the index of its sequence."""
    return SamplingTable(
        temperature=to_device([s.temperature for s, _ in rows], np.float32, device),
        top_k=to_device([s.top_k for s, _ in rows], np.int32, device),
        top_p=to_device([s.top_p for s, _ in rows], np.float32, device),
        noise_key=to_device([noise_key(s.seed, index) for s, index in rows], np.int64, device),
        min_p=to_device([s.min_p for s, _ in rows], np.float32, device),
    )


def noise_key(seed: int, sequence_index: int) -> int:
    """64 well-mixed bits, so that neighbouring seeds share nothing."""
    digest = hashlib.sha256(f"{seed} {sequence_index}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
