"""Beam search, by the rules of transformers' `generate`."""

import heapq
import itertools
from dataclasses import dataclass, field, replace

from splitserve.v1.inference_pb2 import NOT_FINISHED, FinishReason

from ..types.logits_update import BANNED
from ..types.request import Job
from ..types.sampler_output import SamplerOutput
from ..types.sequence import Output, Sequence

_AT_ONCE, _NEVER = 1, 2  # `SamplingConfig.early_stopping`


@dataclass(eq=False)
class BeamSearch:
    widths: list[int]  # for each output token. The last holds on.
    num_returned: int
    diversity_rate: float = 0.0
    length_penalty: float = 1.0
    early_stopping: int = 0

    first_tokens: SamplerOutput | None = None
    """Of the rivals for the first place, those that became a beam or a finished sequence."""

    # Both are replaced and never changed, so that another thread may read them.
    _finished: list[Sequence] = field(default_factory=list)  # the best first
    _so_far: list[Sequence] = field(default_factory=list)  # those, and the beams that run

    def num_rivals(self, beam: Sequence) -> int:
        """Enough of its next tokens to fill every place, even if the best ones end the output."""
        job = beam.job
        num_endings = len(job.end_ids) + len(job.stop_words.words if job.stop_words else ())
        return self._width(beam) + num_endings

    def advance(self, beams: list[Sequence]) -> list[tuple[Sequence, Sequence]]:
        """Once every beam has its rivals: the next beams, if any, each after its parent."""
        job, width = beams[0].job, self._width(beams[0])
        is_last_step = beams[0].num_output_tokens + 1 >= job.max_tokens
        running: list[tuple[Sequence, Sequence]] = []
        finished, used = list(self._finished), []
        for place, (parent, index) in enumerate(self._candidates(beams)):
            if len(running) == width or (is_last_step and place == width):
                break
            assert parent.rivals is not None
            child = parent.child(len(running), parent.rivals.pick(index))
            child.score = parent.score + parent.rivals.scores[index]
            if not child.has_ended:
                running.append((parent, child))
            elif place < width:
                finished.append(child)
            else:
                continue
            used.append(index)
        if beams[0].num_output_tokens == 0 and beams[0].rivals is not None:
            self.first_tokens = beams[0].rivals.pick(*used)

        self._finished = heapq.nlargest(max(self.widths), finished, key=self._final_score)
        if running and self._is_settled(max((child for _, child in running), key=_score)):
            running = []
        self._so_far = [*self._finished, *(child for _, child in running)]
        return running

    def outputs(self, job: Job, reason: FinishReason = NOT_FINISHED) -> list[Output]:
        """The best sequences. Cut short for some `reason`, the running beams compete too."""
        so_far = self._so_far
        if not so_far and job.first_tokens is not None:  # the engine has not got to them
            stem, trial = Sequence.root(job), replace(self, _finished=[], _so_far=[])
            stem.rivals = job.first_tokens
            trial.advance([stem])
            so_far = trial._so_far
        best = heapq.nlargest(self.num_returned, so_far, key=self._final_score)
        return [
            replace(
                beam.unreported(),
                sequence_index=index,
                finish_reason=beam.finish_reason or reason,
                is_last=True,
                beam_score=self._final_score(beam),
            )
            for index, beam in enumerate(best)
        ]

    def _width(self, beam: Sequence) -> int:
        return self.widths[min(beam.num_output_tokens, len(self.widths) - 1)]

    def _candidates(self, beams: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Each beam's rivals, the best first. A banned token is only ever a last resort."""
        ranked = sorted(
            (-(beam.score + score + self.diversity_rate * beam.index), beam.index, index)
            for beam in beams
            for index, score in enumerate(beam.rivals.scores if beam.rivals else ())
        )
        allowed = list(itertools.takewhile(lambda entry: entry[0] < -BANNED / 2, ranked))
        return [(beams[beam_index], index) for _, beam_index, index in allowed or ranked[:1]]

    def _final_score(self, beam: Sequence) -> float:
        return beam.score / beam.num_output_tokens**self.length_penalty

    def _is_settled(self, best: Sequence) -> bool:
        """Whether there is no hope that the best running beam will displace a finished one."""
        if len(self._finished) < max(self.widths):
            return False
        length = best.num_output_tokens
        if self.early_stopping == _NEVER and self.length_penalty > 0:
            length = best.job.max_tokens
        hope = best.score / length**self.length_penalty
        return self.early_stopping == _AT_ONCE or hope <= self._final_score(self._finished[-1])


def _score(beam: Sequence) -> float:
    return beam.score
