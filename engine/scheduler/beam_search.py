"""Beam search, by the rules of transformers' `generate`.

A request's lists of beams are replaced and never changed, so that another thread may read them.
"""

import heapq
import itertools
from dataclasses import replace

from splitserve.v1.inference_pb2 import NOT_FINISHED, FinishReason

from ..types.logits_update import BANNED
from ..types.request import BeamParams
from ..types.sequence import RequestState, Sequence, SequenceOutput

_AT_ONCE, _NEVER = 1, 2  # `SamplingConfig.early_stopping`


def advance_beams(state: RequestState) -> list[tuple[Sequence, Sequence]]:
    """Once every beam has its candidates: the next beams, if any, each after its parent."""
    beams, params = state.sequences, state.request.beams
    assert params is not None
    width = params.width_at(beams[0].num_output_tokens)
    is_last_step = beams[0].num_output_tokens + 1 >= state.request.max_tokens
    running: list[tuple[Sequence, Sequence]] = []
    finished, used = list(state.finished_beams), []
    for place, (parent, index) in enumerate(_rank_candidates(beams, params)):
        if len(running) == width or (is_last_step and place == width):
            break
        assert parent.candidates is not None
        child = parent.child(len(running), parent.candidates.pick(index))
        child.score = parent.score + parent.candidates.scores[index]
        if not child.has_ended:
            running.append((parent, child))
        elif place < width:
            finished.append(child)
        else:
            continue
        used.append(index)
    if beams[0].num_output_tokens == 0 and beams[0].candidates is not None:
        state.first_tokens = beams[0].candidates.pick(*used)

    state.finished_beams = heapq.nlargest(max(params.widths), finished, key=_final_score)
    if running and _is_settled(max((child for _, child in running), key=lambda s: s.score), params):
        running = []
    state.best_beams = [*state.finished_beams, *(child for _, child in running)]
    return running


def beam_outputs(state: RequestState, reason: FinishReason = NOT_FINISHED) -> list[SequenceOutput]:
    """The best sequences. Cut short for some `reason`, the running beams compete too."""
    beams, params = state.best_beams, state.request.beams
    assert params is not None
    if not beams and state.first_tokens is not None:  # the engine has not forked them yet
        trial = RequestState(state.request)
        trial.sequences = [replace(Sequence.root(trial), candidates=state.first_tokens)]
        advance_beams(trial)
        beams = trial.best_beams
    return [
        replace(
            beam.unreported(),
            state=state,
            sequence_index=index,
            finish_reason=beam.finish_reason or reason,
            is_last=True,
            beam_score=_final_score(beam),
        )
        for index, beam in enumerate(heapq.nlargest(params.num_returned, beams, key=_final_score))
    ]


def _rank_candidates(beams: list[Sequence], params: BeamParams) -> list[tuple[Sequence, int]]:
    """The best first. A banned token is only ever a last resort."""
    ranked = sorted(
        (-(beam.score + score + params.diversity_rate * beam.index), beam.index, index)
        for beam in beams
        for index, score in enumerate(beam.candidates.scores if beam.candidates else ())
    )
    allowed = list(itertools.takewhile(lambda entry: entry[0] < -BANNED / 2, ranked))
    return [(beams[beam_index], index) for _, beam_index, index in allowed or ranked[:1]]


def _final_score(beam: Sequence) -> float:
    assert beam.request.beams is not None
    return beam.score / beam.num_output_tokens**beam.request.beams.length_penalty


def _is_settled(best: Sequence, params: BeamParams) -> bool:
    """Whether the best running beam can no longer displace a finished one."""
    if len(finished := best.state.finished_beams) < max(params.widths):
        return False
    length = best.num_output_tokens
    if params.early_stopping == _NEVER and params.length_penalty > 0:
        length = best.request.max_tokens
    bound = best.score / length**params.length_penalty
    return params.early_stopping == _AT_ONCE or bound <= _final_score(finished[-1])
