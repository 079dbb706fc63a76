"""A stem gives way to children that share its blocks: n sequences, the next beams, or a hand-off.

A split request and an unsplit one branch in the same way, from the same first tokens.
"""

from splitserve.v1.inference_pb2 import NOT_FINISHED, FinishReason

from ..kv_cache.manager import KvCacheManager
from ..types.request import Job
from ..types.sequence import Output, Sequence


def branch(job: Job, cache: KvCacheManager) -> tuple[list[Sequence], list[Output]]:
    """Returns the children that are to run, and what there is to report.

    Every stem must have its rivals, and the cache may keep its blocks.
    """
    stems = job.sequences
    if job.search is None:
        job.sequences = _fan_out(job, stems[0])
        running = [(stems[0], child) for child in job.sequences if not child.has_ended]
        outputs = [s.report() for s in job.sequences if s.index not in job.dropped_indices]
        outputs = [output for output in outputs if output.token_ids or output.is_last]
    else:
        running = job.search.advance(stems)
        job.first_tokens = job.search.first_tokens
        job.sequences = [child for _, child in running]
        outputs = [] if running else job.search.outputs(job)

    if job.hands_off and (running or job.on_progress):
        outputs = outputs or [child.unreported() for child in job.sequences]
        outputs[-1].leased_blocks = cache.lease(cache.kept_for(stems[0]))
        for sequence in job.sequences:
            sequence.has_ended = True
        running = []
    for output in outputs:
        output.is_last = output.is_last or not running
        output.is_final = output is outputs[-1] and not running
    for stem, child in running:
        cache.bequeath(stem, child)
    for stem in stems:
        cache.forget(stem)
    return [child for _, child in running], outputs


def cut_short(job: Job, reason: FinishReason, num_sent: dict[int, int]) -> list[Output]:
    """The last outputs of a job that ends now. It changes nothing that the engine uses.

    `num_sent` has each open sequence's index, and how many of its tokens the caller has.
    """
    outputs = job.search.outputs(job, reason) if job.search else []
    if not outputs:
        for index, offset in num_sent.items():
            output = Output(job, index, offset, [], [], NOT_FINISHED, is_last=True)
            if offset == 0 and job.first_tokens is not None:
                output = Sequence.root(job).child(index, job.first_tokens.pick(index)).unreported()
            output.finish_reason, output.is_last = output.finish_reason or reason, True
            outputs.append(output)
    if outputs:
        outputs[-1].is_final = True
    return outputs


def _fan_out(job: Job, stem: Sequence) -> list[Sequence]:
    assert stem.rivals is not None
    job.first_tokens = stem.rivals
    children = [stem.child(i, stem.rivals.pick(i)) for i in range(job.num_sequences)]
    for child in children:
        if child.index in job.resumed:
            child.resume(job.resumed[child.index])
        child.has_ended |= child.index in job.dropped_indices
    return children
