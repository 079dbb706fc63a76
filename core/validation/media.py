"""Whether `multimodal_input`, and what goes with it, fits the prompt and the model."""

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import MediaInfo

from ..config.limits import Limits
from ..config.server import MAX_MEDIA
from ..multimodal.grids import count_rows, tokens_in_rows
from ..protocol import requests
from ..protocol.checks import check_tensor, refuse_beside
from ..protocol.media_spans import MediaSpan, position_delta, spans_of
from ..utils.errors import invalid
from ..utils.tensors import FLOAT_TYPES, elements_of

_INPUT, _MASK = "multimodal_input", "cross_attention_mask"
_HASH_BYTES = 32


def check_media(request: Request, limits: Limits) -> None:
    info, config = limits.media, request.output_config
    if not requests.has_media(request) or info is None:
        for param, is_set in (
            ("request_type", requests.is_encoder_only(request)),
            ("return_encoder_output", config.return_encoder_output),
            *((name, request.HasField(name)) for name in (_INPUT, _MASK, "mrope_config")),
            ("encoder_output_length", request.HasField("encoder_output_length")),
        ):
            if is_set:
                raise invalid(param, "is for a request that has something to encode")
        return
    refuse_beside(
        "an encoder's input",
        position_ids=request.position_ids,
        prompt_tuning_config=requests.count_virtual_tokens(request),
    )
    spans = _check_spans(request, info)
    if request.HasField("mrope_config"):
        delta = position_delta(spans) if info.HasField("patching") else None
        if delta != request.mrope_config.mrope_position_deltas:
            raise invalid("mrope_config", f"does not fit the images, whose delta is {delta}")
    if info.decoder_start_ids:
        _check_cross_attention(request, spans[0].end)
    else:
        others = {name: request.HasField(name) for name in (_MASK, "encoder_output_length")}
        refuse_beside("images, which are not cross-attended to", **others)


def _check_spans(request: Request, info: MediaInfo) -> list[MediaSpan]:
    given, prompt = request.multimodal_input, request.input_token_ids[:]
    count, is_cross = len(given.multimodal_hashes), bool(info.decoder_start_ids)
    counts = len(given.multimodal_positions), len(given.multimodal_lengths), len(given.grids)
    is_whole = counts == (count, count, 0 if is_cross else count)
    if not is_whole or not 1 <= count <= (1 if is_cross else MAX_MEDIA):
        raise invalid(_INPUT, "must have a hash, a position, a length and any grid for each input")
    if any(len(digest) != _HASH_BYTES for digest in given.multimodal_hashes):
        raise invalid(_INPUT, f"must have hashes of {_HASH_BYTES} bytes")
    spans, end = spans_of(request), 0
    for span in spans:
        length = span.end - span.start
        found = prompt[span.start : span.end].count(info.placeholder_id)
        fits = end <= span.start < span.end <= len(prompt)
        if is_cross:
            fits &= not span.start and prompt.count(info.placeholder_id) == found == length
            fits &= info.speech.num_positions in (0, length)
        else:
            fits &= span.grid.rows > 0 and found == count_rows(span.grid, info) > 0
            fits &= found <= (info.max_bidirectional_tokens or found)
            if fits and not info.HasField("tiling"):
                fits = prompt[span.start : span.end] == tokens_in_rows(span.grid, info)
        if not fits:
            raise invalid(_INPUT, "does not match the placeholders in the prompt")
        end = span.end
    return spans


def _check_cross_attention(request: Request, length: int) -> None:
    config = request.output_config
    if len(request.input_token_ids) == length:
        raise invalid("input_token_ids", "has no token for the decoder to start from")
    refuse_beside(
        "an encoder-decoder, whose prompt starts with the encoder's positions",
        prompt_top_log_probs=config.HasField("prompt_top_log_probs"),
        include_input_in_output=config.include_input_in_output,
        return_context_logits=config.return_context_logits,
        additional_model_outputs=requests.wants_context_hidden_states(config),
        pooling=config.HasField("pooling"),
    )
    if request.HasField("encoder_output_length") and request.encoder_output_length != length:
        problem = f"is {request.encoder_output_length}, but that output has {length} positions"
        raise invalid("encoder_output_length", problem)
    if request.HasField(_MASK):
        mask = request.cross_attention_mask
        check_tensor(_MASK, mask, None, length, dtypes=("int32", *FLOAT_TYPES))
        if not elements_of(mask).any(axis=1).all():
            raise invalid(_MASK, "has a row that leaves its token nothing to see")
