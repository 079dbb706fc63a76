"""Moving, merging and rewriting messages so that a chat template accepts them.

What happens to a message depends on the template, and on no message after the next reply. So a
conversation's prompt begins with the prompt of its previous turn.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

from .chat_template import SYSTEM_ROLES, letter_of, shape_of
from .schemas.parts import Json
from .tool_parsers.format import CallFormat
from .tool_parsers.history import REASONING_KEYS, tool_response, with_calls_as_text

Takes = Callable[[str], bool]
"""Whether a template takes conversations of this shape. `chat_template` has the letters."""


def fit(
    messages: list[Json], takes: Takes, form: CallFormat, has_tools: bool, continues: bool
) -> list[Json]:
    """Adapt the messages to a template. If the model `continues` the last, that is left open."""
    fitted = _place_instructions(messages, takes, has_tools)
    if not takes("uaau"):
        fitted = _join_runs(fitted, "assistant")
    fitted = _place_calls(fitted, takes, form)
    if not takes("uuau"):
        fitted = _join_runs(fitted, "user")
    return _fill_gaps(list(fitted), takes, continues)


def as_one_message(messages: list[Json]) -> Json:
    """Flatten a conversation, for a template that renders only one user message."""
    if len(messages) == 1:
        return messages[0]
    lines = (f"{each['role'].capitalize()}: {each['content']}" for each in messages)
    return {"role": "user", "content": "\n\n".join(lines)}


def _place_instructions(messages: list[Json], takes: Takes, has_tools: bool) -> Iterator[Json]:
    """A system message that the template has no place for is put at the start of a user turn."""

    def may_come_later(letter: str) -> bool:
        return takes(f"u{letter}au") and takes(f"ua{letter}u") and takes(f"ua{letter}au")

    num_opening = len(_opening_of(messages))
    opening = _fit_opening(messages[:num_opening], takes, has_tools)
    yield from opening
    waiting = [] if opening else messages[:num_opening]
    for message in messages[num_opening:]:
        if message["role"] in SYSTEM_ROLES:
            own = _as_instruction(message, may_come_later)
            if own is None:
                waiting.append(message)
                continue
            message = own
        if waiting and message["role"] == "user":
            message = message | {"content": _text_of([*waiting, message])}
        elif waiting:
            yield {"role": "user", "content": _text_of(waiting)}
        waiting = []
        yield message
    if waiting:
        yield {"role": "user", "content": _text_of(waiting)}


def _fit_opening(messages: list[Json], takes: Takes, has_tools: bool) -> list[Json]:
    """The system messages before the first turn. Empty if the template takes none."""
    groups: list[list[Json]] = []

    def may_follow(letter: str) -> bool:
        start = shape_of(group[0] for group in groups[-2:]) + letter
        # Mistral's templates show it only if the last message is the user's, not a tool's.
        is_lost_later = has_tools and takes("uct") and not takes(f"{start}uct")
        return takes(f"{start}u") and not is_lost_later

    for message in messages:
        if own := _as_instruction(message, may_follow):
            groups.append([own])
        elif groups:
            groups[-1].append(message)
        else:
            break
    return list(map(_joined, groups))


def _as_instruction(message: Json, is_taken: Callable[[str], bool]) -> Json | None:
    """The message in its own role if that is accepted, or else in the system role, or None."""
    if is_taken(letter_of(message)):
        return message
    return message | {"role": "system"} if is_taken("s") else None


def _place_calls(messages: Iterable[Json], takes: Takes, form: CallFormat) -> Iterator[Json]:
    """Tool calls and results that the template would drop or refuse become text."""
    caller = ""  # the letter of the assistant's message that answers would now follow
    for message in messages:
        letter = letter_of(message)
        if letter in "cCmM" and not takes(f"u{_answered(letter)}au"):
            message, letter = with_calls_as_text(message, form), "a"
        elif letter == "t" and not all(takes(f"u{_answered(caller)}{end}") for end in ("", "au")):
            message = {"role": "user", "content": tool_response(message)}
        if message["role"] != "tool":
            caller = letter if message["role"] == "assistant" else ""
        yield message


def _fill_gaps(messages: list[Json], takes: Takes, continues: bool) -> list[Json]:
    """Insert blank turns where the template requires one that the conversation lacks."""
    filled = _opening_of(messages)
    turns = messages[len(filled) :]
    if (first := shape_of(turns[:1])) != "u":
        start = {"": "", "a": "au", "e": "eu", "t": "tau"}.get(first, f"{_answered(first)}au")
        if not takes(shape_of(filled[-2:]) + start):
            filled.append({"role": "user", "content": ""})
    blank = {"role": "assistant", "content": "" if takes("ueu") else "..."}
    reply = ""  # the shape of the assistant's last message, and of any answers to it
    for message in turns:
        letter = letter_of(message)
        if letter == "u" and reply not in "ae" and not takes(f"u{reply}u"):
            filled.append(blank)
        is_open = continues and message is turns[-1]
        filled.append(message | blank if letter == "e" and not is_open else message)
        if letter == "t":
            reply = _answered(reply.rstrip("t"))
        else:
            reply = letter if message["role"] == "assistant" else ""
    return filled


def _opening_of(messages: list[Json]) -> list[Json]:
    return list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))


def _answered(letter: str) -> str:
    return letter + ("tt" if letter in ("m", "M") else "t")


def _join_runs(messages: Iterable[Json], role: str) -> Iterator[Json]:
    for has_role, run in itertools.groupby(messages, lambda message: message["role"] == role):
        own = list(run)
        yield from [_joined(own)] if has_role else own


def _joined(messages: list[Json]) -> Json:
    if len(messages) == 1:
        return messages[0]
    joined = messages[0] | {"content": _text_of(messages)}
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    if reasoning := _text_of(messages, "reasoning"):
        joined |= dict.fromkeys(REASONING_KEYS, reasoning)
    return joined


def _text_of(messages: list[Json], key: str = "content") -> str:
    return "\n\n".join(str(message[key]) for message in messages if message.get(key))
