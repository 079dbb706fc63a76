"""Reading and validating a request's media, and placing their tokens in its prompt."""

import hashlib
import itertools
from collections.abc import Callable
from typing import TypeVar

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import Media, MediaInfo

from ..config.limits import MAX_REQUEST_BYTES, Limits
from ..config.server import MediaConfig
from ..protocol.checks import (
    check_finite,
    check_range,
    check_tensor,
    check_token_ids,
    refuse_beside,
    refuse_unknown_fields,
    too_long,
)
from ..protocol.media_spans import position_delta, spans_of
from ..protocol.requests import has_media
from ..tenancy.shared_threads import SharedThreads
from ..tenancy.tenant_cache import TenantCache
from ..tenancy.tenants import current_tenant, salt_of
from ..utils.errors import RequestError, invalid, rename_param
from ..utils.tensors import elements_of, to_tensor, with_elements
from .audio import read_audio
from .grids import Encode, count_rows, grid_for, tokens_for
from .images import read_image
from .transfer import join_entries
from .urls import over_the_limit, read_url

T = TypeVar("T")

_SOURCES = {
    "tiling": ("data", "url", "embedding"),
    "patching": ("data", "url", "embedding"),
    "resizing": ("data", "url", "embedding"),
    "text": ("token_ids", "embedding"),
    "speech": ("data", "url", "samples", "features", "embedding"),
}
_INPUTS = {"text": "text", "speech": "sound"}
_REMEMBERED_SIZES = 4096
_INPUT_FIELDS = (
    "media",
    "multimodal_embedding",
    "encoder_input_token_ids",
    "encoder_input_features",
)
_OTHERS = ("multimodal_input", "mrope_config", "encoder_output_length", "cross_attention_mask")


class MediaProcessor:
    def __init__(self, config: MediaConfig) -> None:
        self.config = config
        self._threads = SharedThreads(2, "media")  # which bounds the memory of decoded files
        self._sizes = TenantCache[tuple[int, int]](_REMEMBERED_SIZES)  # of images that were read

    async def run_in_thread(self, work: Callable[[], T]) -> T:
        return await self._threads.run(current_tenant.get(), work)

    async def prepare(self, request: Request, limits: Limits, encode: Encode) -> None:
        """Needs a tokenized prompt. Afterwards `media` has an entry for each span, or is empty."""
        if (info := limits.media) is None:
            refuse_media(request, limits.why_no_images)
            return
        if not (field := gather_media(request, info, limits)):
            if info.decoder_start_ids and not has_media(request):
                what = "prompt" if info.HasField("text") else "media"
                raise invalid(what, f"is required: the model takes {_input_of(info)}")
            return
        self._check_whole(request, field, info)
        num_spare_bytes, hashes, lengths = MAX_REQUEST_BYTES, [], []
        for index, media in enumerate(request.media):
            try:
                await self._fetch(media, info, num_spare_bytes)
                num_spare_bytes -= media.ByteSize()
                digest, length = await self._read(media, salt_of(request), limits, info)
            except RequestError as error:
                has_many = field in ("media", "multimodal_embedding")
                name = f"{field}[{index}]" if has_many else field
                raise rename_param(error, {"media": name}) from None
            hashes.append(digest)
            lengths.append(length)
        if sum(lengths) >= limits.max_seq_len:
            raise too_long(field, f"would take {sum(lengths)} tokens", limits.max_seq_len)
        request.ClearField("multimodal_input")
        request.multimodal_input.multimodal_hashes.extend(hashes)
        if info.decoder_start_ids:
            place_sequence(request, lengths[0], info)
        else:
            place_images(request, field, info, encode)

    def _check_whole(self, request: Request, field: str, info: MediaInfo) -> None:
        maximum = 1 if info.decoder_start_ids else self.config.max_images
        if (count := len(request.media)) > maximum:
            setting = "" if info.decoder_start_ids else " (media_config.max_images)"
            raise invalid(field, f"has {count} inputs, and the limit is {maximum}{setting}")
        refuse_beside(
            f"an encoder's input ({field})",
            session_params=request.HasField("session_params"),
            position_ids=request.position_ids,
            truncate_prompt_tokens=request.truncate_prompt_tokens and field != "input_token_ids",
        )

    async def _fetch(self, media: Media, info: MediaInfo, max_bytes: int) -> None:
        refuse_unknown_fields(media, "media")
        if (source := media.WhichOneof("source")) is None:
            raise invalid("media", "is empty")
        if source not in _SOURCES[info.WhichOneof("input") or ""]:
            raise invalid("media", f"cannot be {source}, because the model takes {_input_of(info)}")
        if source == "url":
            media.data = await read_url(
                media.url, "media", self.config, max_bytes, self.run_in_thread
            )
        if media.ByteSize() > max_bytes:
            raise over_the_limit("media")

    async def _read(
        self, media: Media, salt: str, limits: Limits, info: MediaInfo
    ) -> tuple[bytes, int]:
        """Convert it to the encoder's input. Returns its hash, and its embedding's row count."""
        if info.HasField("text") and media.HasField("token_ids"):  # which is quick
            check_tensor("media", media.token_ids, None, dtypes=["int32"])
            check_token_ids("media", elements_of(media.token_ids).tolist(), limits)
            return _hash(media), media.token_ids.shape[0]
        if media.HasField("embedding"):
            return await self.run_in_thread(lambda: _read_embedding(media, limits, info))
        if info.HasField("speech"):
            return await self.run_in_thread(lambda: _read_sound(media, info))
        check_range("longest_edge", media.longest_edge, 0)
        asked = (media.longest_edge, self.config.longest_edge)
        media.longest_edge = min(filter(None, asked), default=0)
        media.ClearField("grid")
        key = salt, (digest := await self.run_in_thread(lambda: _hash(media)))
        if (size := self._sizes.get(tenant := current_tenant.get(), key)) is None:
            maximum = self.config.max_image_pixels
            size = await self.run_in_thread(lambda: read_image(media.data, "media", maximum).size)
            self._sizes.put(tenant, key, size)
        media.grid.CopyFrom(grid_for(*size, media, info, "media"))
        return digest, count_rows(media.grid, info)


def _read_embedding(media: Media, limits: Limits, info: MediaInfo) -> tuple[bytes, int]:
    num_rows = info.speech.num_positions or None
    if not info.decoder_start_ids:
        if min(media.grid.rows, media.grid.columns) < 1:
            raise invalid("media", "needs the grid that came with its embedding")
        num_rows = count_rows(media.grid, info)
    check_finite("media", media.embedding, num_rows, limits.encoder_width)
    return _hash(media), media.embedding.shape[0]


def _read_sound(media: Media, info: MediaInfo) -> tuple[bytes, int]:
    speech = info.speech
    window_s = speech.window_samples / speech.sampling_rate
    limit = "the model's window. /v1/audio/transcriptions takes more"
    if media.HasField("features"):
        check_finite("media", media.features, speech.num_mel_bins, speech.num_frames)
    elif media.HasField("samples"):
        check_finite("media", media.samples, None)
        if media.samples.shape[0] > speech.window_samples:
            raise invalid("media", f"is longer than {window_s:g} s, which is {limit}")
    else:
        samples = read_audio(media.data, "media", speech.sampling_rate, window_s, limit)
        media.samples.CopyFrom(to_tensor(samples))
    return _hash(media), speech.num_positions


def _hash(media: Media) -> bytes:
    return hashlib.sha256(media.SerializeToString(deterministic=True)).digest()


def _input_of(info: MediaInfo) -> str:
    return _INPUTS.get(info.WhichOneof("input") or "", "images")


def refuse_media(request: Request, cause: str) -> None:
    """Refuse any multimodal field, for a model with no encoder."""
    for field, _ in request.ListFields():
        if field.name in _INPUT_FIELDS or field.name in _OTHERS:
            problem = "cannot be used, because the model takes only a prompt"
            raise invalid(field.name, f"{problem}: {cause}" if cause else problem)


def gather_media(request: Request, info: MediaInfo, limits: Limits) -> str:
    """Move the encoder's input to `Request.media`. Returns the field that had it, or ""."""
    given = [field.name for field, _ in request.ListFields() if field.name in _INPUT_FIELDS]
    if given[1:]:
        refuse_beside(given[0], **{given[1]: True})
    params = request.context_phase_params
    if not given and not has_media(request) and params.HasField("multimodal_input"):
        request.multimodal_input.CopyFrom(params.multimodal_input)
        if params.HasField("mrope_config"):
            request.mrope_config.CopyFrom(params.mrope_config)
    match name := next(iter(given), ""):
        case "multimodal_embedding":
            request.media.extend(join_entries(request.multimodal_embedding, name))
        case "encoder_input_features":
            request.media.add(features=request.encoder_input_features)
        case "encoder_input_token_ids":
            request.media.add(token_ids=with_elements("int32", request.encoder_input_token_ids[:]))
        case "" if info.HasField("text") and request.input_token_ids:
            if has_media(request) and request.input_token_ids[0] == limits.vocab_size:
                return ""  # it was prepared before
            request.media.add(token_ids=with_elements("int32", request.input_token_ids[:]))
            name = "input_token_ids"
    if name not in ("", "media"):
        request.ClearField(name)  # pyright: ignore[reportArgumentType]
    return name


def place_sequence(request: Request, length: int, info: MediaInfo) -> None:
    """An encoder-decoder's prompt is the encoder's positions, then the decoder's tokens."""
    own = list(itertools.dropwhile(info.placeholder_id.__eq__, request.input_token_ids))
    request.input_token_ids[:] = [info.placeholder_id] * length + (own or info.decoder_start_ids[:])
    request.multimodal_input.multimodal_positions.append(0)
    request.multimodal_input.multimodal_lengths.append(length)


def place_images(request: Request, field: str, info: MediaInfo, encode: Encode) -> None:
    """Expand each image's placeholder in the prompt. It is idempotent."""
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
        first = start - own.index(placeholder)
        if count == num_rows and first >= end and prompt[first : first + len(own)] == own:
            start = first  # as transformers' processor leaves it
        elif count == len(grids):
            prompt[start : start + 1] = own
        else:
            raise invalid(field, "has an image of another size than the prompt has tokens for")
        end = start + len(own)
        placed.multimodal_positions.append(start)
        placed.multimodal_lengths.append(len(own))
        placed.grids.append(grid)
    request.input_token_ids[:] = prompt
    if info.HasField("patching") and not request.HasField("mrope_config"):
        request.mrope_config.mrope_position_deltas = position_delta(spans_of(request))
        request.mrope_config.SetInParent()
