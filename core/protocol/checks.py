"""Small checks of protobuf fields, from which request validation is built."""

import copy
import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from splitserve.v1.tensor_pb2 import Tensor

from ..config.limits import MAX_PARTS, MAX_REQUEST_BYTES, MAX_STRING_LENGTH, MAX_VALUES, Limits
from ..utils.errors import RequestError, invalid
from ..utils.tensors import ELEMENT_TYPES, FLOAT_TYPES, from_tensor

_PART_TYPES = (FieldDescriptor.TYPE_MESSAGE, FieldDescriptor.TYPE_STRING)
_FEW_TOKENS = 64
_MAX_COPIED_BYTES = 1 << 20


def too_long(param: str, problem: str, max_len: int, remark: str = "") -> RequestError:
    """A context-length error in OpenAI's words, which LiteLLM and others match on."""
    context = f"This model's maximum context length is {max_len} tokens{remark}."
    return invalid(param, f"{problem}. {context}", reason="context_length_exceeded")


def check_range(param: str, value: float, minimum: float, maximum: float = math.inf) -> None:
    if not minimum <= value <= maximum:
        is_open = maximum == math.inf
        allowed = f"at least {minimum:g}" if is_open else f"from {minimum:g} to {maximum:g}"
        raise invalid(param, f"must be {allowed}, not {value:.7g}")


def check_count(param: str, entries: Sized, maximum: int) -> None:
    if len(entries) > maximum:
        raise invalid(param, f"has {len(entries)} entries, and the limit is {maximum}")


def check_strings(param: str, strings: list[str], maximum: int) -> None:
    check_count(param, strings, maximum)
    for text in strings:
        if not 1 <= len(text) <= MAX_STRING_LENGTH:
            lengths = f"1 to {MAX_STRING_LENGTH}"
            raise invalid(param, f"takes strings of {lengths} characters, not {len(text)}")


def check_token_ids(param: str, token_ids: Sequence[int], limits: Limits) -> None:
    if len(token_ids) > _FEW_TOKENS:
        array = np.asarray(token_ids)  # which protobuf fills without a Python int for each
        token_ids = int(array.min()), int(array.max())
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < limits.vocab_size:
            vocabulary = f"0 to {limits.vocab_size - 1}"
            raise invalid(param, f"has token id {token_id}, outside the vocabulary ({vocabulary})")


def check_tensor(
    param: str, tensor: Tensor, *shape: int | None, dtypes: Collection[str] = FLOAT_TYPES
) -> None:
    """An axis that is None may have any length but 0."""
    if tensor.dtype not in dtypes:
        raise invalid(param, f"has dtype {tensor.dtype[:20]!r}, and must be {' or '.join(dtypes)}")
    if len(tensor.shape) != len(shape) or not all(
        length > 0 and wanted in (None, length)
        for length, wanted in zip(tensor.shape, shape, strict=True)
    ):
        wanted = ", ".join(str(length or "n") for length in shape)
        raise invalid(param, f"has shape {tensor.shape[:8]}, and must be [{wanted}]")
    size_bytes = math.prod(tensor.shape) * ELEMENT_TYPES[tensor.dtype].itemsize
    if (num_given := len(tensor.data)) != size_bytes:
        raise invalid(param, f"has {num_given} bytes, but its shape and dtype take {size_bytes}")


def check_finite(param: str, tensor: Tensor, *shape: int | None) -> None:
    check_tensor(param, tensor, *shape)
    if not np.isfinite(from_tensor(tensor)).all():
        raise invalid(param, "cannot have NaN or infinity")


def check_size(param: str, message: Message) -> None:
    if (size_bytes := message.ByteSize()) > MAX_REQUEST_BYTES:
        limit = f"the limit of {MAX_REQUEST_BYTES >> 20} MiB"
        raise invalid(param, f"is over {limit}: it has {size_bytes / 2**20:.1f}")


def refuse_beside(other: str, **fields: object) -> None:
    """Refuse the first of `fields` that is set, because it conflicts with `other`."""
    for param, is_set in fields.items():
        if is_set:
            raise invalid(param, f"cannot be used with {other}")


def check_entry_counts(message: Message) -> None:
    """Refuse a message with so many entries that validating it would stall the event loop."""
    unvisited, num_values, num_parts = [message], 0, 0
    while unvisited:
        for field, value in unvisited.pop().ListFields():
            if isinstance(value, Message):
                unvisited.append(value)
            elif isinstance(value, Collection) and not isinstance(value, str | bytes):
                is_map = isinstance(value, Mapping)
                num_values += len(value)
                num_parts += len(value) * (field.type in _PART_TYPES and not is_map)
                for count, maximum in ((num_parts, MAX_PARTS), (num_values, MAX_VALUES)):
                    if count > maximum:
                        problem = f"has {len(value)} entries, and the limit is {maximum} in all"
                        raise invalid(field.name, problem)
                if field.message_type is not None and not is_map:
                    unvisited += value


def refuse_unknown_fields(message: Message, path: str) -> None:
    """protobuf can tell quickly that there are none, but only by dropping them from a copy."""
    if (size_bytes := message.ByteSize()) <= _MAX_COPIED_BYTES:
        (known := copy.deepcopy(message)).DiscardUnknownFields()
        if known.ByteSize() == size_bytes:
            return
    _find_unknown_field(message, path)


def _find_unknown_field(message: Message, path: str) -> None:
    unknown = UnknownFieldSet(message)
    if len(unknown):
        raise invalid(path, f"has field number {unknown[0].field_number}, unknown to this server")
    for field, value in message.ListFields():
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            children: Iterable[Message] = [value] if isinstance(value, Message) else value
            for child in children:
                _find_unknown_field(child, field.name)
