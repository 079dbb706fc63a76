"""The ways to run one attempt of a request. The caller reserves `worker`, and releases it."""

import asyncio
import functools
import secrets
from collections.abc import AsyncGenerator

from splitserve.v1.inference_pb2 import NOT_FINISHED, ContextPhaseParams, Request, Result

from ...core.protocol.results import PROMPT_FIELDS, take_fields
from ...core.utils.errors import RequestError
from ..registry.remote_worker import Cause, Interruption, RemoteWorker
from .derive import context_request, generation_request
from .params import early_params
from .routed_request import RoutedRequest

# After a hand-off the generation server releases the lease itself. If an abort reached the context
# server first, the generation server would take the missing lease for a failure and recompute.
_HAND_OFF_GRACE_S = 0.5


def run_aggregated(routed: RoutedRequest, worker: RemoteWorker) -> AsyncGenerator[Result]:
    """One worker runs all that is left of the request."""
    return routed.submit(worker, routed.request)


async def run_context_first(
    routed: RoutedRequest, worker: RemoteWorker, context: RemoteWorker
) -> AsyncGenerator[Result]:
    """Run the context phase, and then send the generation phase with the params that it gave."""
    with _Lease(routed, context) as lease:
        firsts, params = await _prefill(routed, context, context_request(routed.request))
        if not _has_more(firsts):
            for result in firsts:
                yield result
            return
        # Sent before anything is yielded, so that a slow client cannot delay it.
        rest = routed.submit(worker, generation_request(routed.request, params))
        lease.is_handed_off = True
        for result in await _first_results(routed, firsts, rest):
            yield result
        async for result in rest:
            yield result


async def run_generation_first(
    routed: RoutedRequest, worker: RemoteWorker, context: RemoteWorker
) -> AsyncGenerator[Result]:
    """Send both phases at once, so that KV blocks are pulled while the prompt is computed."""
    with _Lease(routed, context) as lease:
        ids = ContextPhaseParams(
            disagg_id=secrets.randbits(64), disagg_info_endpoint=context.peer_address
        )
        prefill = context_request(routed.request, ids)
        params = early_params(prefill, context)
        output_queue = routed.send(worker, generation_request(routed.request, params))
        lease.is_handed_off = True
        firsts, params = await _prefill(routed, context, prefill)
        del prefill  # or a long prompt would be held twice for the whole stream
        if not _has_more(firsts):
            for result in firsts:
                yield result
            return
        rest = routed.read(worker, output_queue, routed.request)
        if not routed.is_beam_search:
            rest = _check_first_tokens(params.first_gen_tokens[:], rest)
        for result in await _first_results(routed, firsts, rest):
            yield result
        async for result in rest:
            yield result


async def run_single_phase(routed: RoutedRequest, worker: RemoteWorker) -> AsyncGenerator[Result]:
    """For a context-only or encoder-only request."""
    attempt_id, ends = routed.attempt_id, list[Result]()
    try:
        async for result in routed.submit(worker, routed.request, is_accepted=not routed.is_new):
            if result.is_sequence_final:
                ends.append(result)
            yield result
    finally:
        # A client's context-only request keeps its lease, unless stop strings ended it.
        if _has_more(ends) and ends[-1].is_final:
            worker.release(attempt_id, abort=False)


class _Lease:
    """Aborts the attempt on its context server on exit, which frees its KV blocks there."""

    def __init__(self, routed: RoutedRequest, context: RemoteWorker) -> None:
        self.is_handed_off = False
        self._release = functools.partial(context.release, routed.attempt_id, abort=True)

    def __enter__(self) -> "_Lease":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        may_pull = self.is_handed_off and not isinstance(error, (RequestError, Interruption))
        delay_s = _HAND_OFF_GRACE_S if may_pull else 0.0
        asyncio.get_running_loop().call_later(delay_s, self._release)


async def _prefill(
    routed: RoutedRequest, context: RemoteWorker, request: Request
) -> tuple[list[Result], ContextPhaseParams]:
    results = [result async for result in routed.submit(context, request)]
    params = results[-1].context_phase_params
    results[-1].ClearField("context_phase_params")  # which leaves `params` as it is
    return results, params


async def _first_results(
    routed: RoutedRequest, firsts: list[Result], rest: AsyncGenerator[Result]
) -> list[Result]:
    """Turn the context phase's results into the start of the whole stream."""
    if routed.is_beam_search:  # a beam's first token may be pruned later, so it is not sent
        routed.progress.carry_over(firsts[-1].perf_metrics)
        result = await anext(rest)
        result.MergeFrom(take_fields(firsts[0], PROMPT_FIELDS))
        return [result]
    for result in firsts:
        result.is_final = False
        result.is_sequence_final &= result.finish_reason != NOT_FINISHED
    return firsts


async def _check_first_tokens(
    first_tokens: list[int], results: AsyncGenerator[Result]
) -> AsyncGenerator[Result]:
    """A worker that never got these samples its own, which may differ on some kernels."""
    async for result in results:
        own = [] if result.output_offset else result.output_token_ids[:1]
        if own and own != [first_tokens[result.sequence_index]]:
            raise Interruption(Cause.MOVED)
        yield result


def _has_more(results: list[Result]) -> bool:
    """Whether a context phase with these results has left something to generate."""
    return any(r.is_sequence_final and r.finish_reason == NOT_FINISHED for r in results)
