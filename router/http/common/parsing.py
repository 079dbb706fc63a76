"""Reading a JSON body into its model, with an error that names the field."""

import base64
from contextvars import ContextVar
from typing import Annotated, Any, TypeVar

import numpy as np
from grpc import StatusCode
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ....core.config.limits import MAX_PARTS, MAX_VALUES
from ....core.utils.errors import RequestError, invalid
from ....core.utils.heap import without_collections

Json = dict[str, Any]
T = TypeVar("T")

_BRANCHES = ("str", "int", "float", "bool")
num_body_strings = ContextVar("num_body_strings", default=0)
"""About how many strings and keys the current call's body has."""

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Uint32 = Annotated[int, Field(ge=0, lt=2**32)]
Uint64 = Annotated[int, Field(ge=0, lt=2**64)]
List = Annotated[list[T], Field(fail_fast=True)]
TokenIds = List[Int32]


class ApiModel(BaseModel):
    """The base of all request bodies. Null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, extra="allow")

    def given(self, *names: str) -> Json:
        """Those of the named fields that are not null."""
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}


class ClosedModel(ApiModel):
    """Refuses any other field, where a misspelt one would go unnoticed and do harm."""

    model_config = ConfigDict(extra="forbid")


AnyBody = TypeVar("AnyBody", bound=ApiModel)


def parse_body(kind: type[AnyBody], data: bytes) -> AnyBody:
    _check_value_counts(data)
    try:
        with without_collections():
            return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _explain(error) from None


def parse_fields(kind: type[AnyBody], fields: Json) -> AnyBody:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explain(error) from None


def required(path: str, value: Any) -> Any:
    if value is None:
        raise invalid(path, "is required")
    return value


def decode_base64(param: str, text: str | None, problem: str = "is not base64") -> bytes:
    try:
        return base64.b64decode(text or "", validate=True)
    except ValueError:
        raise invalid(param, problem) from None


def _check_value_counts(data: bytes) -> None:
    """Limit the number of values without parsing, since parsing stalls every stream."""
    text = np.frombuffer(data, np.uint8)  # several times faster than `bytes.count`
    num_commas, num_quotes = (int(np.count_nonzero(text == mark)) for mark in b',"')
    if num_quotes // 2 > MAX_PARTS:
        num_quotes -= data.count(b'\\"')
    num_body_strings.set(num_strings := num_quotes // 2)
    for name, count, maximum in (
        ("values", num_commas, MAX_VALUES),
        ("strings and keys", num_strings, MAX_PARTS),
    ):
        if count > maximum:
            message = f"The body has about {count} {name}, and the limit is {maximum}."
            raise RequestError(StatusCode.INVALID_ARGUMENT, message)


def _explain(error: ValidationError) -> RequestError:
    # Each branch of a union reports an error. The one that got furthest says the most.
    problems = error.errors(include_url=False, include_input=False)
    problem = max(problems, key=lambda p: (len(_path(p["loc"])), not p["type"].endswith("_type")))
    path = _path(problem["loc"])
    if not path:
        message = f"The body must be a JSON object. {problem['msg']}"
        return RequestError(StatusCode.INVALID_ARGUMENT, message)
    if problem["type"] == "extra_forbidden":
        return invalid(path, "is not a field of this route")
    if problem["type"] == "missing":
        return invalid(path, "is required")
    return invalid(path, f"is not valid: {problem['msg']}")


def _path(location: tuple[int | str, ...]) -> str:
    """Pydantic's error location without the names of union branches: `messages[0].content`."""
    path = ""
    for part in location:
        if isinstance(part, int):
            path += f"[{part}]"
        elif part not in _BRANCHES and part.isidentifier() and not part[0].isupper():
            path += f".{part}"
    return path.removeprefix(".")
