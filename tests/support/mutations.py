"""Bad input made from good: JSON, protobuf messages and bytes, changed by a seeded `Random`."""

import copy
import json
import math

from google.protobuf.descriptor import FieldDescriptor as Field

SMALL = [0, 0, 1, 1, 2, 2, 3, 4, 5, 16, 20, 64, 128, 256, 299]
INTS = [-1, -2, 300, 4094, 4095, 4096, 2**31 - 1, -(2**31), 2**32 - 1, 2**63 - 1, 2**64 - 1]
FLOATS = [0.0, -0.0, 0.1, 0.5, 0.999999, 1.0, 2.0, 10.0, -10.0, 100.0, -100.0, -1.0, 1e-45, 1e-38]
FLOATS += [1e-300, 3e38, -3e38, 1e300, math.inf, -math.inf, math.nan]
TEXTS = [
    *("", " ", "a", "0", "-1", "\0", "a\0b", "\r\n", "é", "🙂", "\ufeff", "\uffff", "²", "%s{0}"),
    *(
        "<eos>",
        "a" * 1025,
        "é" * 5000,
        "9" * 5000,
        "(",
        "a*",
        "[^\\s\\S]",
        "(a{99}){99}",
        "{{ x }}",
    ),
    *("root ::= root", 'root ::= "a"+', "start: /a/", "null", "[]", "{}", "{", "[" * 3000),
    *('{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '{"\\u0000": 1}', '{"messages": 1}'),
    *('{"properties": {"\\ud800": {"const": NaN}}}', '{"properties": 1, "$defs": [1]}'),
    *('{"$ref": "#"}', '{"type": "object"}', '{"enum": []}', '{"a":' * 400 + "1" + "}" * 400),
    *("user", "assistant", "tool", "system", "f", "even", "hidden_states", "float32", "tiny"),
]
LENGTHS = [0, 1, 1, 2, 2, 3, 17, 129, 300, 5000]
_INT_RANGES = {
    Field.CPPTYPE_INT32: range(-(2**31), 2**31),
    Field.CPPTYPE_INT64: range(-(2**63), 2**63),
    Field.CPPTYPE_UINT32: range(2**32),
    Field.CPPTYPE_UINT64: range(2**64),
}


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, length = rng.randint(0, max(0, len(data) - 1)), rng.choice([1, 1, 2, 8])
        match rng.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = rng.choice([rng.randbytes(length), b"\0", b"\xff" * 9, data[:at]])
            case 3:
                data[at : at + length] = rng.randbytes(length)
            case _:
                data[at : at + 1] = [byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1]]
    return bytes(data)


def mutate_json(rng, body, names):
    """Change or remove a few values at any depth, or add a key out of `names`."""
    body = copy.deepcopy(body)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        parent, key = rng.choice([*_places(body), (body, None)])
        if key is None or (isinstance(parent, dict) and rng.random() < 0.35):
            parent[rng.choice(names if rng.random() < 0.9 else TEXTS)] = _any_json(rng)
        elif rng.random() < 0.1:
            del parent[key]
        else:
            parent[key] = _like(rng, parent[key]) if rng.random() < 0.7 else _any_json(rng)
    return body


def _places(value, depth=0):
    """Each container and key, but not far into a long list or a deep one."""
    if isinstance(value, dict | list) and depth < 8:
        for key in value if isinstance(value, dict) else range(len(value))[:3]:
            yield value, key
            yield from _places(value[key], depth + 1)


def _like(rng, value):
    """Of the same type, so that it gets past the parser."""
    match value:
        case bool():
            return not value
        case int():
            return rng.choice(rng.choice([SMALL, [*INTS, 2**64, -(10**400)]]))
        case float():
            return rng.choice(FLOATS)
        case str():
            return rng.choice([*TEXTS, "\ud800", "a\udfff"])
        case list() if len(json.dumps(value)) < 500:
            return (value * (length := rng.choice(LENGTHS)))[:length]
    return {}


def _any_json(rng):
    value = _like(rng, rng.choice([True, False, 0, 0, 0.0, "", [1], ["a"], {}]))
    if rng.random() < 0.3:
        wrap = rng.choice([lambda inner: [inner], lambda inner: {"a": inner}])
        for _ in range(rng.choice([1, 1, 1, 2, 150, 250])):
            value = wrap(value)
    return None if rng.random() < 0.05 else value


def mutate_message(rng, message, skipped=()):
    """Set or clear one field at any depth, by the descriptor alone. `skipped` has field names."""
    fields = [field for field in message.DESCRIPTOR.fields if field.name not in skipped]
    given = [field for field, _ in message.ListFields() if field in fields]
    nested = [field for field in fields if field.message_type]
    field = rng.choice(rng.choice([fields, given, nested]) or fields)
    kind, value = field.message_type, getattr(message, field.name)
    if rng.random() < 0.08:
        message.ClearField(field.name)
    elif kind and kind.GetOptions().map_entry:
        value[_scalar(rng, kind.fields[0])] = _scalar(rng, kind.fields[1])
    elif kind and field.is_repeated:
        item = rng.choice(value) if value and rng.random() < 0.7 else value.add()
        mutate_message(rng, item, skipped)
        if rng.random() < 0.15 and item.ByteSize() < 500:
            value.extend([item] * rng.choice(LENGTHS))
    elif kind:
        mutate_message(rng, value, skipped)
    elif field.is_repeated:
        items = [_scalar(rng, field) for _ in range(rng.randint(1, 3))]
        length = rng.choice([*LENGTHS, *[len(value)] * 4])
        is_long_text = any(isinstance(item, str) and len(item) > 100 for item in items)
        value[:] = items if is_long_text else (items * length)[:length]
    else:
        setattr(message, field.name, _scalar(rng, field))


def _scalar(rng, field):
    if field.type == Field.TYPE_BYTES:
        return rng.choice([b"\0", b"\xff", b"\x7f"]) * rng.choice([0, 1, 16, 32, 256, 1200])
    match field.cpp_type:
        case Field.CPPTYPE_BOOL:
            return rng.random() < 0.8
        case Field.CPPTYPE_ENUM:
            return rng.choice([*field.enum_type.values_by_number, -1, 99])
        case Field.CPPTYPE_STRING:
            return rng.choice(TEXTS)
        case Field.CPPTYPE_FLOAT | Field.CPPTYPE_DOUBLE:
            return rng.choice(FLOATS)
    extremes = [number for number in INTS if number in _INT_RANGES[field.cpp_type]]
    return rng.choice(rng.choice([SMALL, extremes]))
