"""`/tokenize` and `/detokenize`, as in vLLM."""

from splitserve.v1.chat_pb2 import TOOL_MODE_NONE
from splitserve.v1.inference_pb2 import Request

from ...frontend.router import Router
from ..common.bodies import Conversation, Messages, TruncationSide
from ..common.endpoint import Route, translate
from ..common.extra_fields import PROMPT_FIELDS, refuse_unsupported
from ..common.generation import adapter_named
from ..common.parsing import ApiModel, Int32, Json, TokenIds
from ..common.writing import LargeJson
from .conversation import add_conversation
from .translation import fold_reasoning_options

_TEXT_FIELDS = ("prompt", "add_special_tokens", "truncate_prompt_tokens", "truncation_side")


class TokenizeBody(Conversation):
    """It may be a whole chat body, of which only the fields that shape the prompt count."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    tool_choice: str | Json | None = None
    truncate_prompt_tokens: Int32 | None = None
    truncation_side: TruncationSide | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ApiModel):
    model: str | None = None
    tokens: TokenIds
    skip_special_tokens: bool | None = None


async def _tokenize(router: Router, request_id: int, body: TokenizeBody) -> LargeJson:
    model = router.registry.model
    adapter_named(body.model, model)
    refuse_unsupported(body, only=PROMPT_FIELDS)
    request = Request(**body.given(*_TEXT_FIELDS))
    if messages := body.messages:
        fold_reasoning_options(body)
        await translate(router, lambda: add_conversation(request, messages, body))
    if body.tool_choice == "none":
        request.tool_choice.mode = TOOL_MODE_NONE
    await router.tokenize(request)
    backend, max_model_len = model.tokenizer.backend, router.registry.limits().max_seq_len
    spell = backend.id_to_token if backend and body.return_token_strs else None
    token_ids = request.input_token_ids
    reply = {"count": len(token_ids), "max_model_len": max_model_len, "tokens": iter(token_ids)}
    return LargeJson(reply | {"token_strs": spell and map(spell, token_ids)})


async def _detokenize(router: Router, request_id: int, body: DetokenizeBody) -> Json:
    model = router.registry.model
    adapter_named(body.model, model)
    skipped = model.tokenizer.special_ids if body.skip_special_tokens else ()
    return {"prompt": router.detokenize([id_ for id_ in body.tokens if id_ not in skipped])}


ROUTES = {
    "/tokenize": Route(TokenizeBody, _tokenize),
    "/detokenize": Route(DetokenizeBody, _detokenize, lambda body: {"token_ids": "tokens"}),
}
