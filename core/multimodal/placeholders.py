"""Putting the tokens of media that have been read into a prompt. A second time changes nothing."""

import itertools

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import MediaInfo

from ..protocol.media_spans import position_delta, spans_of
from ..utils.errors import invalid
from .grids import Encode, count_rows, tokens_for


def place_sequence(request: Request, length: int, info: MediaInfo) -> None:
    """An encoder-decoder's sequence is the encoder's positions, and then the decoder's tokens."""
    own = list(itertools.dropwhile(info.placeholder_id.__eq__, request.input_token_ids))
    request.input_token_ids[:] = [info.placeholder_id] * length + (own or info.decoder_start_ids[:])
    request.multimodal_input.multimodal_positions.append(0)
    request.multimodal_input.multimodal_lengths.append(length)


def place_images(request: Request, field: str, info: MediaInfo, encode: Encode) -> None:
    prompt, grids = request.input_token_ids[:], [media.grid for media in request.media]
    placeholder, placed = info.placeholder_id, request.multimodal_input
    if not prompt:  # an encoder-only request needs none
        prompt = [placeholder] * len(grids)
    count, num_rows = prompt.count(placeholder), sum(count_rows(grid, info) for grid in grids)
    if count not in (len(grids), num_rows):
        raise invalid(
            field,
            f"has {len(grids)} images, but the prompt has {count} of their placeholder, which is "
            f"token {placeholder}. It takes one for each, and none in its text",
        )
    end = 0
    for grid in grids:
        own, start = tokens_for(grid, info, encode), prompt.index(placeholder, end)
        if count == num_rows:  # as transformers' processor leaves it
            start -= own.index(placeholder)
            if start < end or prompt[start : start + len(own)] != own:
                raise invalid(field, "has an image of another size than the prompt has tokens for")
        else:
            prompt[start : start + 1] = own
        end = start + len(own)
        placed.multimodal_positions.append(start)
        placed.multimodal_lengths.append(len(own))
        placed.grids.append(grid)
    request.input_token_ids[:] = prompt
    if info.HasField("patching") and not request.HasField("mrope_config"):
        request.mrope_config.mrope_position_deltas = position_delta(spans_of(request))
        request.mrope_config.SetInParent()
