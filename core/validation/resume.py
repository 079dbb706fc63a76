"""Whether `resume` fits the request that it came with."""

import math

from splitserve.v1.inference_pb2 import Request

from ..config.limits import Limits
from ..protocol import requests
from ..protocol.checks import check_token_ids, refuse_beside
from ..utils.errors import invalid


def check_resume(request: Request, limits: Limits) -> None:
    if not request.resume:
        return
    refuse_beside(
        "resume",
        request_type=requests.phases_of(request) != "mixed",
        beam_width=requests.beam_widths(request.sampling_config),
        best_of=request.best_of > requests.num_returned(request),
        include_input_in_output=request.output_config.include_input_in_output,
        return_all_generated_tokens=request.return_all_generated_tokens,
    )
    if (count := len(request.resume)) != (num_sequences := requests.num_returned(request)):
        raise invalid("resume", f"has {count} entries, but there are {num_sequences} sequences")
    if all(sequence.has_ended for sequence in request.resume):
        raise invalid("resume", "leaves nothing to generate: every sequence has ended")
    max_tokens = requests.max_tokens_of(request, limits)
    for sequence in request.resume:
        if (length := len(sequence.output_token_ids)) > max_tokens:
            raise invalid("resume", f"has {length} tokens, but max_tokens is {max_tokens}")
        check_token_ids("resume", sequence.output_token_ids[:], limits)
        if math.isnan(sequence.cum_log_prob):
            raise invalid("resume", "has a cum_log_prob that is not a number")
