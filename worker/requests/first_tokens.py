"""A request's first tokens, as `ContextPhaseParams` carry them from one engine to another."""

from splitserve.v1.inference_pb2 import ContextPhaseParams

from ...engine.types.sampler_output import OutputOptions, SamplerOutput, TokenLogprobs


def write_first_tokens(first: SamplerOutput, params: ContextPhaseParams) -> None:
    params.first_gen_tokens.extend(first.token_ids)
    params.first_gen_log_probs.extend(first.log_probs)
    params.first_gen_scores.extend(first.scores)
    params.first_gen_log_prob_details.extend(d.log_probs for d in first.details if d.log_probs)
    for _, logits, hidden_state in first.details[:1]:  # all come from the same ones
        if logits is not None:
            params.first_gen_logits.CopyFrom(logits)
        if hidden_state is not None:
            params.first_gen_hidden_state.CopyFrom(hidden_state)


def read_first_tokens(params: ContextPhaseParams, options: OutputOptions | None) -> SamplerOutput:
    token_ids = params.first_gen_tokens[:]
    first = SamplerOutput(
        token_ids, params.first_gen_log_probs[:], scores=params.first_gen_scores[:]
    )
    if options is not None:
        first.details = [
            TokenLogprobs(
                None if options.num_top is None else params.first_gen_log_prob_details[index],
                params.first_gen_logits if options.logits else None,
                params.first_gen_hidden_state if options.hidden_state else None,
            )
            for index in range(len(token_ids))
        ]
    return first
