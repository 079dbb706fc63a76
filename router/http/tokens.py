"""`/tokenize` and `/detokenize`, as in vLLM."""

from splitserve.v1.inference_pb2 import Request

from ..pipeline import Router
from .bodies import Conversation, Messages
from .conversation import add_conversation
from .endpoint import Route
from .extra_fields import refuse_unsupported
from .generation import check_model_name
from .parsing import Json, Part, TokenIds


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Part):
    model: str | None = None
    tokens: TokenIds


async def _tokenize(router: Router, request_id: int, body: TokenizeBody) -> Json:
    model = router.members.model
    check_model_name(body.model, model)
    refuse_unsupported(body, only=("chat_template", "documents", "functions"))  # it may be a chat's
    request = Request(**body.given("prompt", "add_special_tokens"))
    if body.messages:
        add_conversation(request, body.messages, body)
    await router.tokenize(request)
    token_ids, backend = request.input_token_ids[:], model.tokenizer.backend
    pieces = (
        list(map(backend.id_to_token, token_ids)) if backend and body.return_token_strs else None
    )
    return {
        "count": len(token_ids),
        "max_model_len": router.members.limits().max_seq_len,
        "tokens": token_ids,
        "token_strs": pieces,
    }


async def _detokenize(router: Router, request_id: int, body: DetokenizeBody) -> Json:
    check_model_name(body.model, router.members.model)
    return {"prompt": router.detokenize(body.tokens)}


TOKENIZE = Route(TokenizeBody, _tokenize, lambda body: {})
DETOKENIZE = Route(DetokenizeBody, _detokenize, lambda body: {"token_ids": "tokens"})
