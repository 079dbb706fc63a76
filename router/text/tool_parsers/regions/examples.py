"""Making up a text that a delimiter's pattern matches, for grammars and prompts to write."""

import re

_PIECE = re.compile(
    r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?P?<\w+>|\(\?(?:<?[=!]|[a-z]*[:>])|(?:[*+?]|\{[\d,]+\})[?+]?|.",
    re.DOTALL,
)
_MAY_BE_ABSENT = re.compile(r"[*?]|\{[0,]")
_REPEATS = re.compile(r"\+|\{\d")
_SPECIAL = {r"\s": "\n", r"\n": "\n", r"\t": "\t", r"\d": "0", r"\w": "a", ".": "a"}
_SPECIAL |= dict.fromkeys(("^", "$", r"\A", r"\Z", r"\b"), "")


def example_of(pattern: str) -> str:
    """A group called `name` or `key` is written in capitals. The caller checks the result.

    Optional parts are left out, but for line breaks: patterns allow those where models write them.
    """
    groups: list[tuple[str, list[list[str]]]] = [("(", [[]])]  # each start, and its alternatives
    for piece in _PIECE.findall(pattern):
        alternatives = groups[-1][1]
        if piece.startswith("("):
            groups.append((piece, [[]]))
        elif piece == ")" and len(groups) > 1:
            text = _of_group(*groups.pop())
            groups[-1][1][-1].append(text)
        elif piece == "|":
            alternatives.append([])
        elif _MAY_BE_ABSENT.match(piece):
            alternatives[-1][-1:] = [last for last in alternatives[-1][-1:] if last == "\n"]
        elif not _REPEATS.match(piece):
            alternatives[-1].append(_of_character(piece))
    return _of_group(*groups[0])


def _of_group(start: str, alternatives: list[list[str]]) -> str:
    if named := re.search("<(name|key)>", start):
        return named[1].upper()
    is_assertion = start[-1] in "=!"
    return "" if is_assertion else next(filter(None, map("".join, alternatives)), "")


def _of_character(piece: str) -> str:
    if piece.startswith("["):
        return next((letter for letter in "\n a0" if re.fullmatch(piece, letter)), piece[1])
    return _SPECIAL.get(piece, piece[-1])
