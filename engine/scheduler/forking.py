"""Forking a parent into children that share its blocks: n sequences, the next beams, or a hand-off.

A split request and an unsplit one fork in the same way, from the same first tokens.
"""

from splitserve.v1.inference_pb2 import NOT_FINISHED, FinishReason

from ..kv_cache.manager import KvCacheManager
from ..types.sequence import RequestState, Sequence, SequenceOutput
from .beam_search import advance_beams, beam_outputs


def fork(state: RequestState, cache: KvCacheManager) -> tuple[list[Sequence], list[SequenceOutput]]:
    """Returns the children that are to run, and what there is to report.

    Every parent must have its candidates, and the cache may retain its blocks.
    """
    parents, connector = state.sequences, state.request.connector
    if state.request.beams is None:
        state.sequences = _fan_out(parents[0])
        running = [(parents[0], child) for child in state.sequences if not child.has_ended]
        outputs = [s.report() for s in state.sequences if s.index not in state.dropped_indices]
        outputs = [output for output in outputs if output.token_ids or output.is_last]
    else:
        running = advance_beams(state)
        state.sequences = [child for _, child in running]
        outputs = [] if running else beam_outputs(state)

    if connector.hands_off and (running or connector.on_progress):
        outputs = outputs or [child.unreported() for child in state.sequences]
        outputs[-1].leased_blocks = cache.lease(parents[0])
        for sequence in state.sequences:
            sequence.has_ended = True
        running = []
    for output in outputs:
        output.is_last = output.is_last or not running
        output.is_final = output is outputs[-1] and not running

    for parent, child in running:
        cache.share_blocks(parent, child)
    for parent in parents:
        cache.drop_retained(parent)
    return [child for _, child in running], outputs


def cut_short(
    state: RequestState, reason: FinishReason, num_sent: dict[int, int]
) -> list[SequenceOutput]:
    """The last outputs of a request that ends now. It only reads, so any thread may call it.

    `num_sent` has each open sequence's index, and how many of its tokens the caller has.
    """
    outputs = beam_outputs(state, reason) if state.request.beams else []
    if not outputs:
        for index, offset in num_sent.items():
            output = SequenceOutput(state, index, offset, [], [], NOT_FINISHED, is_last=True)
            if offset == 0 and (first := state.first_tokens) is not None:
                output = Sequence.root(state).child(index, first.pick(index)).unreported()
            output.finish_reason, output.is_last = output.finish_reason or reason, True
            outputs.append(output)
    if outputs:
        outputs[-1].is_final = True
    return outputs


def _fan_out(parent: Sequence) -> list[Sequence]:
    state, first = parent.state, parent.candidates
    assert first is not None
    state.first_tokens = first
    children = [parent.child(i, first.pick(i)) for i in range(state.request.num_sequences)]
    for child in children:
        child.resume()
        child.has_ended |= child.index in state.dropped_indices
    return children
