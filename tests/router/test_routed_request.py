import pytest

from splitserve.core.serving.request_context import RequestContext
from splitserve.core.utils.errors import RequestError
from splitserve.router.dispatch.routed_request import RoutedRequest
from splitserve.router.registry.remote_worker import Cause
from splitserve.v1.inference_pb2 import Request, Result


def test_only_losses_count_and_a_new_token_starts_the_count_again():
    routed = RoutedRequest(RequestContext(1), Request(input_token_ids=[1], max_tokens=9))
    for offset in range(3):
        routed.progress.add(Result(output_token_ids=[7], output_offset=offset))
        for cause in (Cause.LOST, Cause.MOVED, Cause.SUSPENDED, Cause.LOST, Cause.MOVED):
            routed.start_next_attempt(cause, max_retries=2)
    assert (routed.num_migrations, routed.request.resume[0].output_token_ids) == (12, [7] * 3)
    routed.progress.add(Result(output_token_ids=[7], output_offset=2))  # not a new one
    with pytest.raises(RequestError, match=r"max_retries \(2\)"):
        routed.start_next_attempt(Cause.LOST, max_retries=2)
