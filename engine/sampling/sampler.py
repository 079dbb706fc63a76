"""From a step's logits to its tokens. A step with no special sequence goes straight through."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Kernels, SamplingTable
from ...kernels.streams import to_device, to_host
from ..types.heartbeat import Heartbeat
from ..types.runner import Forward, RunnerSequence
from ..types.sampler_output import OutputOptions, SamplerOutput, TokenLogprobs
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
        candidates = self._candidates(parents, forward, processed)
        return PendingSamples(
            token_ids, lambda: [candidates.get(line, each) for line, each in enumerate(wait())]
        )

    def _process(
        self, logits: Tensor, rows: Tensor, special: dict[int, RunnerSequence], keeps_original: bool
    ) -> Tensor:
        processing = {line: s for line, s in special.items() if s.request.logits_processors}
        if not processing:
            return logits
        original = logits
        if keeps_original or logits.dtype != torch.float32:
            # A GPU's allocator has a cache, from which the next forward pass can take it too.
            scratch = self._scratch if logits.is_cpu else self._scratch.new_empty(0)
            logits = scratch.resize_(logits.shape).copy_(logits)
        for lines, _ in _beam_runs(processing):  # they process log-probs, as in transformers
            top_ids = self._top_ids(own := original[lines], 1)
            tops, log_probs = own.gather(1, top_ids.long()), self._kernels.log_probs(own, top_ids)
            logits[lines].sub_(tops).add_(log_probs)
        update = collect_update(processing, logits.shape[1], self._heartbeat)
        apply_update(self._kernels, logits, update, processing, self._heartbeat)
        if update.top_p:
            lines = to_device(list(update.top_p), np.int64, logits.device)
            values = to_device(list(update.top_p.values()), np.float32, logits.device)
            self._table.top_p[rows[lines]] = values
        return logits

    def _candidates(
        self, parents: dict[int, RunnerSequence], forward: Forward, processed: Tensor
    ) -> dict[int, SamplerOutput]:
        """By line: a beam's best next tokens, or the first token of each of n. It waits."""
        found = dict[int, SamplerOutput]()
        for lines, beam in _beam_runs(parents):
            best = self._best_tokens(beam, forward.logits[lines], processed[lines])
            found.update(enumerate(best, lines.start))
        for line, parent in parents.items():
            if parent.request.beams is None:
                own = slice(line, line + 1)
                found[line] = self._first_tokens(parent, forward.logits[own], processed[own])
            if options := parent.request.token_outputs:
                found[line].details = self._details(found[line].token_ids, options, forward, line)
        return found

    def _first_tokens(
        self, parent: RunnerSequence, logits: Tensor, processed: Tensor
    ) -> SamplerOutput:
        request, count, device = parent.request, parent.request.num_sequences, processed.device
        table = sampling_table([(request.sampling, index) for index in range(count)], device)
        rows = torch.arange(count, dtype=torch.int32, device=device)
        positions = torch.full_like(rows, len(parent.token_ids))
        ids = self._kernels.sample(processed.repeat(count, 1), table, rows, positions)
        if not request.wants_log_probs:
            return SamplerOutput(ids.tolist())
        return SamplerOutput(ids.tolist(), self._kernels.log_probs(logits, ids[None])[0].tolist())

    def _best_tokens(
        self, beam: RunnerSequence, logits: Tensor, processed: Tensor
    ) -> list[SamplerOutput]:
        """For each line of a run, enough to fill every place, even if the best ones end."""
        request = beam.request
        assert request.beams is not None
        num_ends = len(request.end_ids) + len(
            request.stop_words.words if request.stop_words else ()
        )
        count = min(request.beams.width_at(beam.num_output_tokens) + num_ends, logits.shape[1])
        ids = self._top_ids(processed, count)
        scores, log_probs = processed.gather(1, ids.long()), self._kernels.log_probs(logits, ids)
        if not request.logits_processors:  # or `_process` has done this, with the same rounding
            scores = scores.float() - scores[:, :1] + log_probs[:, :1]
        return [
            SamplerOutput(own_ids, own_log_probs if request.wants_log_probs else (), scores=own)
            for own_ids, own_log_probs, own in zip(
                *to_host([ids, log_probs, scores])(), strict=True
            )
        ]

    def _top_ids(self, logits: Tensor, count: int) -> Tensor:
        any_ids = torch.zeros(len(logits), dtype=torch.int32, device=logits.device)
        return self._kernels.rank(logits, any_ids, count)[1]

    def _details(
        self, token_ids: list[int], options: OutputOptions, forward: Forward, line: int
    ) -> list[TokenLogprobs]:
        count, ids = len(token_ids), to_device(token_ids, np.int32, forward.logits.device)
        states = forward.hidden_states[line].expand(count, -1)
        each = Forward(forward.logits[line : line + 1].repeat(count, 1), states)
        by_line = dict.fromkeys(range(count), options)
        return [s.details[0] for s in compute_logprobs(self._kernels, each, ids, False, by_line)()]


def _beam_runs(sequences: dict[int, RunnerSequence]) -> Iterator[tuple[slice, RunnerSequence]]:
    """Neighbouring lines of one search, which kernels take together with no copy, and a beam."""
    beams = [(line, each) for line, each in sequences.items() if each.request.beams]
    places = ((line - index, each.owner) for index, (line, each) in enumerate(beams))
    first = 0
    for _, run in itertools.groupby(places):
        (line, beam), count = beams[first], len(list(run))
        yield slice(line, line + count), beam
        first += count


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
