"""A request of the router's own, which shows that the fleet really generates."""

import asyncio
from contextlib import aclosing

from splitserve.v1.inference_pb2 import LENGTH, POOLING_LAST, OutputConfig, PerfMetrics, Request
from splitserve.v1.metrics_pb2 import Origin

from ...core.protocol.requests import new_request_id
from ...core.serving.request_context import RequestContext
from ...core.tenancy.tenants import EVERYONE, current_tenant
from ...core.utils.errors import RequestError, unavailable
from ...core.utils.tensors import to_tensor
from ...core.validation.preprocess import LARGEST_PRIORITY
from .router import Router


async def probe_fleet(router: Router) -> PerfMetrics:
    """Generate two tokens, since the context phase alone makes the first. Raises on failure."""
    if not router.is_ready:
        raise unavailable(router.why_not_ready())
    current_tenant.set(EVERYONE)  # so that it waits behind no tenant, whoever has asked
    request = Request(
        input_token_ids=[0],
        max_tokens=2,
        ignore_eos=True,
        priority=LARGEST_PRIORITY,  # a long queue is no sign of ill health
        output_config=OutputConfig(return_perf_metrics=True),
    )
    if router.limits().lacks_head:
        request.max_tokens, request.output_config.pooling = 0, POOLING_LAST
    if (media := router.limits().media) and media.HasField("speech"):
        request.media.add(samples=to_tensor([0.0]))
    request_id, timeout_s = new_request_id(), router.settings.health_generate_timeout_s
    # As if it were a list's later prompt, which a full queue does not refuse.
    request_context = RequestContext(
        request_id, is_first=False, origin=Origin(request_id=request_id, is_probe=True)
    )
    try:
        async with asyncio.timeout(timeout_s):
            await router.prepare(request)
            async with aclosing(router.run(request_context, request)) as results:
                last = [result async for result in results][-1]
    except TimeoutError:
        limit = f"health_generate_timeout_s ({timeout_s:g})"
        raise unavailable(f"The fleet did not generate two tokens within {limit}.") from None
    except RequestError as error:
        raise unavailable(f"The fleet could not generate: {error.message}") from None
    if last.finish_reason != LENGTH:
        raise unavailable("The fleet's request was cut short before its two tokens.")
    return last.perf_metrics
