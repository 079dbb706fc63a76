"""The JSON bodies of the completion routes. Ranges are checked later, on the `Request`."""

from typing import Annotated, Any, Literal, TypeVar

from grpc import StatusCode
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...core.errors import RequestError, invalid
from ...core.requests import MAX_STOP_WORDS

MAX_MESSAGES = 10_000
MAX_CONTENT_PARTS = 1_000

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
TokenIds = Annotated[list[Int32], Field(fail_fast=True)]


class Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(Part):
    include_usage: bool | None = None


class DisaggregatedParams(Part):
    request_type: Literal["context_only", "generation_only", "context_and_generation"]
    first_gen_tokens: TokenIds | None = None
    ctx_request_id: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    encoded_opaque_state: str | None = None


class Body(Part):
    """What both routes take. Null is the same as leaving a field out."""

    model: str | None = None
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_WORDS)] | None = None
    end_id: Int32 | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Int32 | None = None
    return_token_ids: bool | None = None
    return_perf_metrics: bool | None = None
    disaggregated_params: DisaggregatedParams | None = None


class CompletionBody(Body):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]


class ContentPart(Part):
    type: str
    text: str | None = None


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        str
        | Annotated[list[ContentPart], Field(max_length=MAX_CONTENT_PARTS, fail_fast=True)]
        | None
    ) = None


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    prompt_token_ids: TokenIds | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(kind: type[AnyBody], data: bytes) -> AnyBody:
    try:
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _explain(error) from None


def _explain(error: ValidationError) -> RequestError:
    # Each branch of a union reports an error. The one that got furthest says the most.
    problems = error.errors(include_url=False, include_input=False)
    problem = max(problems, key=lambda p: (len(_path(p["loc"])), not p["type"].endswith("_type")))
    path = _path(problem["loc"])
    if not path:
        message = f"The body must be a JSON object. {problem['msg']}"
        return RequestError(StatusCode.INVALID_ARGUMENT, message)
    if problem["type"] == "missing":
        return invalid(path, "is required")
    return invalid(path, f"is not valid: {problem['msg']}")


def _path(location: tuple[int | str, ...]) -> str:
    """Pydantic's location, less the names of union branches: `messages[0].content`."""
    path = ""
    for part in location:
        if isinstance(part, int):
            path += f"[{part}]"
        elif part != "str" and part.isidentifier():
            path += f".{part}"
    return path.removeprefix(".")
