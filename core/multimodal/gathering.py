"""Several fields can bring an encoder's input. This leaves it all in `Request.media`."""

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import MediaInfo

from ..config.limits import Limits
from ..protocol.checks import refuse_beside
from ..protocol.requests import has_media
from ..utils.errors import invalid
from ..utils.tensors import with_elements
from .outputs import join_entries

_BRINGERS = ("media", "multimodal_embedding", "encoder_input_token_ids", "encoder_input_features")
_OTHERS = ("multimodal_input", "mrope_config", "encoder_output_length", "cross_attention_mask")


def refuse_media(request: Request) -> None:
    """For a model with no encoder."""
    for field, _ in request.ListFields():
        if field.name in _BRINGERS or field.name in _OTHERS:
            raise invalid(field.name, "cannot be used, because the model takes only a prompt")


def gather_media(request: Request, info: MediaInfo, limits: Limits) -> str:
    """Returns the name of the field that brought them, or nothing if there are none."""
    given = [field.name for field, _ in request.ListFields() if field.name in _BRINGERS]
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
