"""`/tokenize` and `/detokenize`, as in vLLM."""

from splitserve.v1.inference_pb2 import Request

from ..pipeline import Router
from ..text_threads import pieces_of
from .bodies import Conversation, Messages
from .conversation import add_conversation
from .endpoint import Route
from .extra_fields import refuse_unsupported
from .generation import adapter_named
from .parsing import Json, Part, TokenIds
from .writing import write_aside


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Part):
    model: str | None = None
    tokens: TokenIds


async def _tokenize(router: Router, request_id: int, body: TokenizeBody) -> bytes:
    model = router.members.model
    adapter_named(body.model, model)
    refuse_unsupported(body, only=("chat_template", "documents", "functions"))  # it may be a chat's
    request = Request(**body.given("prompt", "add_special_tokens"))
    if body.messages:
        add_conversation(request, body.messages, body)
    await router.tokenize(request)
    backend, max_model_len = model.tokenizer.backend, router.members.limits().max_seq_len

    def reply() -> Json:
        token_ids = [id_ for piece in pieces_of(request.input_token_ids) for id_ in piece]
        spell = backend.id_to_token if backend and body.return_token_strs else None
        return {
            "count": len(token_ids),
            "max_model_len": max_model_len,
            "tokens": token_ids,
            "token_strs": spell and [spell(token_id) for token_id in token_ids],
        }

    return await write_aside(reply)


async def _detokenize(router: Router, request_id: int, body: DetokenizeBody) -> Json:
    adapter_named(body.model, router.members.model)
    return {"prompt": router.detokenize(body.tokens)}


TOKENIZE = Route(TokenizeBody, _tokenize, lambda body: {})
DETOKENIZE = Route(DetokenizeBody, _detokenize, lambda body: {"token_ids": "tokens"})
