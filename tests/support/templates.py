"""Small chat templates. Each has a habit that published ones have."""

from types import SimpleNamespace

from splitserve.router.text.tokenizer import Tokenizer
from splitserve.v1.worker_pb2 import WorkerInfo

_TURN = "[{{ m.role }}]{{ m.content }}"
_TOOLS = (
    "{% for t in tools or [] %}<{{ t.function.name }} {{ t.function.description }}>{% endfor %}"
)
_CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments | tojson }}){% endfor %}"


def _each(body, messages="messages"):
    return f"{{% for m in {messages} %}}{body}{{% endfor %}}"


def _refuse(condition):
    return f"{{{{ raise_exception('refused') if {condition} }}}}"


def _only(condition, body, otherwise=""):
    return f"{{% if {condition} %}}{body}{{% else %}}{otherwise}{{% endif %}}"


_NO_LATER_SYSTEM = _refuse("m.role == 'system' and not loop.first")
_SPOKEN = "messages | rejectattr('role', 'in', ['system', 'tool']) | rejectattr('tool_calls')"
_ALTERNATE = _refuse("(m.role == 'user') != loop.index is odd")
_BY_CALLS = _only("m.tool_calls", f"[assistant]{_CALLS}", _TURN)

TEMPLATES = {
    "any": _TOOLS + _each(_TURN + _CALLS) + "{{ '' if 'developer' }}",
    "first": _each(_NO_LATER_SYSTEM + _TURN),
    "drops": _each(_only("m.role != 'system' or loop.first", _TURN)),
    "none": _each(_refuse("m.role == 'system'") + _TURN),
    "turns": _each(_ALTERNATE + _TURN),
    "comment": "{# 'developer' #}"
    + _each(_only("m.role in ('system', 'user', 'assistant')", _TURN)),
    "hoists": _each(_only("m.role == 'system'", _TURN)) + _each(_only("m.role != 'system'", _TURN)),
    "parts": _each("[{{ m.role }}]{% for p in m.content %}{{ p.text }}{% endfor %}"),
    "drops calls": _TOOLS + _each(_TURN),
    "drops answers": _TOOLS + _each(_only("m.role != 'tool'", _TURN + _CALLS)),
    "one bare call": _TOOLS + _each(_refuse("m.tool_calls | length > 1") + _BY_CALLS),
    "turns around calls": _TOOLS + _each(_ALTERNATE, _SPOKEN) + _each(_NO_LATER_SYSTEM + _BY_CALLS),
    "no blank reply": _TOOLS
    + _each(_ALTERNATE, _SPOKEN)
    + _each(
        _refuse("m.role == 'assistant' and not m.content and not m.tool_calls") + _TURN + _CALLS
    ),
    "answers need calls": _TOOLS
    + _each(
        _refuse(
            "m.role == 'tool' and (loop.first "
            "or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))"
        )
        + _TURN
        + _CALLS
    ),
}
RESTLESS = {
    "system last": _TOOLS
    + _each(
        _only(
            "loop.last and m.role == 'user' and messages[0].role == 'system'",
            "{{ messages[0].content }}",
        )
        + _only("m.role != 'system'", _TURN + _CALLS)
    ),
    "last only": "{{ messages[-1].content }}",
}
"""Those whose prompts never begin with the last turn's."""


def tokenizer_with(folder, template):
    return Tokenizer({"tokenizer.json": (folder / "tokenizer.json").read_bytes()}, template)


def model_with(folder, template):
    """As much of a `ServedModel` as it takes to read a body."""
    tokenizer = tokenizer_with(folder, template)
    return SimpleNamespace(name="tiny", tokenizer=tokenizer, first_worker=WorkerInfo())


_LATER_ANSWER = "messages[loop.index:] | selectattr('role', '==', 'assistant')"
_LATER_ANSWER += " | rejectattr('tool_calls') | list"
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% for t in tools or [] %}{{ '// ' + t.function.description }} {{ t.function.name }}"
    "{% endfor %}{% set last = namespace(name=none) %}"
    + _each(
        "{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}"
        + _refuse("m.content and m.thinking")
        + _only(
            f"(m.content or m.thinking) and not {_LATER_ANSWER}",
            "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>",
        )
        + "<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>"
        "{{ call.arguments | tojson }}<|call|>{% set last.name = call.name %}"
        "{% elif m.role == 'assistant' %}"
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
        "{% elif m.role == 'tool' %}"
        + _refuse("last.name is none")
        + "<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>"
        "{{ m.content }}<|end|>"
        "{% elif m.role == 'user' or loop.first %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    )
    + "{{ '<|start|>assistant' if add_generation_prompt }}"
)
"""With the habits of gpt-oss's: one call for a message, and no text beside its reasoning."""
