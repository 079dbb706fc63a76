"""Harmony, the format of gpt-oss. A reply is a series of messages, each on a channel.

<|channel|>analysis<|message|>Reasoning<|end|><|start|>assistant
<|channel|>commentary<|message|>A remark before a call<|end|><|start|>assistant
<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>
<|channel|>final<|message|>The answer<|return|>

The recipient may also stand before the channel, and then the message is a call on any channel.
"""

import re
from typing import Literal

from ..format import NAME, CallFormat
from ..layout import Delimiter, Layout, Region
from .readers import RegionReader

_TAGS = tuple(
    f"<|{w}|>" for w in ("start", "channel", "constrain", "message", "end", "call", "return")
)
_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END, _CALL, _RETURN = map(re.escape, _TAGS)

_ROLE = f"(?:{_START}assistant)?"
_RECIPIENT = r" ?to=(?:functions\.)?(?P<name>[\w.-]++)"
_REST = rf"(?:[\w .=-]|{_CONSTRAIN}|{_CHANNEL})*+(?:{_MESSAGE})++"  # of a header
_ON_CHANNEL = f"{_ROLE}(?:{_CHANNEL})++"
_NEXT_HEADER = f"(?={_START}|{_CHANNEL})"
_CUT_HEADER = rf"(?:{_START}\w*(?:{_CHANNEL}\w*)?|{_CHANNEL}\w*)\Z"

_OPENING = "<|channel|>commentary to=functions."
_HEAD = f"{NAME} <|constrain|>json<|message|>"


def _message(kind: Literal["reasoning", "content"], channel: str, pattern: str) -> Region:
    opening = Delimiter(pattern, f"<|channel|>{channel}<|message|>")
    closing = Delimiter(f"{_END}|{_RETURN}|{_CALL}|{_NEXT_HEADER}", "<|end|><|start|>assistant")
    return Region(kind, opening, closing, strips=False)


_CALL_HEADER = rf"(?:{_ROLE}|{_ON_CHANNEL}\w+ ){_RECIPIENT}{_REST}"
_LAYOUT = Layout(
    anchor=Delimiter(f"{_START}assistant"),
    regions=(
        Region(
            "tool_calls",
            Delimiter(_CALL_HEADER, _OPENING + _HEAD),
            Delimiter(f"{_CALL}|{_END}|{_RETURN}"),
        ),
        _message("reasoning", "analysis", f"{_ON_CHANNEL}analysis{_REST}"),
        _message("content", "final", f"(?:{_ON_CHANNEL}|{_START}assistant){_REST}"),
        _message("content", "commentary", f"{_ON_CHANNEL}commentary{_MESSAGE}"),
        Region("content", None, Delimiter(f"{_END}|{_RETURN}|{_CUT_HEADER}")),
    ),
)
HARMONY = CallFormat(
    RegionReader, _TAGS, opening=_OPENING, head=_HEAD, closing="<|call|>", layout=_LAYOUT
)
