"""The settings that can change while a server runs, and checking a change as a whole."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, TypeVar

from google.protobuf.struct_pb2 import Struct, Value
from pydantic import TypeAdapter, ValidationError

from ..utils.errors import invalid
from .fields import Section

S = TypeVar("S", bound=Section)

ROUTER_SETTINGS = (
    "max_queued_requests",
    "max_retries",
    "request_timeout_s",
    "schedule_style",
    "conditional_disagg_config.max_local_prefill_length",
)
WORKER_SETTINGS = (
    "max_batch_size",
    "max_num_tokens",
    "scheduler_config.context_chunking_policy",
    "scheduler_config.dynamic_batch_config.enable_batch_size_tuning",
    "scheduler_config.dynamic_batch_config.enable_max_num_tokens_tuning",
    "scheduler_config.dynamic_batch_config.dynamic_batch_moving_average_window",
    "enable_iter_req_stats",
    "print_iter_log",
)


def read_changes(given: Struct, live: Sequence[str]) -> dict[str, Any]:
    """The requested changes by dotted name. Raises if a name is not in `live`."""
    changes: dict[str, Any] = {}
    for name, value in _flatten(from_struct(given), live):
        if name not in live:
            problem = f"has {name[:100]!r}, which is no live setting here."
            raise invalid("settings", f"{problem} Those are {', '.join(live)}.")
        if name in changes:
            raise invalid("settings", f"has {name} twice")
        changes[name] = value
    if not changes:
        raise invalid("settings", f"is empty. It takes {', '.join(live)}.")
    return changes


def with_changes(settings: S, changes: Mapping[str, Any]) -> S:
    """A copy of `settings` with the changes applied. Raises if a value is not valid."""
    for name, value in changes.items():
        try:
            settings = _with_value(settings, name, value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise invalid(name, f"cannot be {repr(value)[:100]}: {problem}") from None
    return settings


def values_of(settings: Section, names: Sequence[str]) -> dict[str, Any]:
    return {name: reduce(getattr, name.split("."), settings) for name in names}


def to_struct(data: Mapping[str, Any]) -> Struct:
    struct = Struct()
    struct.update(data)
    return struct


def from_struct(struct: Struct) -> dict[str, Any]:
    """A `Struct` stores every number as a float, so whole numbers become ints again."""
    return {name: from_value(value) for name, value in sorted(struct.fields.items())}


def from_value(value: Value) -> Any:
    match kind := value.WhichOneof("kind"):
        case "struct_value":
            return from_struct(value.struct_value)
        case "list_value":
            return [from_value(each) for each in value.list_value.values]
        case "number_value" if value.number_value.is_integer():
            return int(value.number_value)
        case "null_value" | None:
            return None
        case _:
            return getattr(value, kind)


def _flatten(tree: dict[str, Any], live: Sequence[str], at: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value and at + key not in live:
            yield from _flatten(value, live, f"{at}{key}.")
        else:
            yield at + key, value


def _with_value(section: S, path: str, value: Any) -> S:
    name, _, rest = path.partition(".")
    if rest:
        value = _with_value(getattr(section, name), rest, value)
    else:
        field = type(section).model_fields[name]
        kind: Any = Annotated[field.annotation, field]
        value = TypeAdapter(kind).validate_python(value, strict=True)
    return section.model_copy(update={name: value})
