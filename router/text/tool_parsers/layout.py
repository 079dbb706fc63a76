"""The layout of a reply whose reasoning, content and calls are regions between delimiters."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import regex

_AT_END = regex.compile(r"(?<!\\)\$|\\[Zz]")


class Delimiter:
    def __init__(self, pattern: str, example: str = "") -> None:
        """A grammar writes it as `example`."""
        self.example = example
        self.pattern = regex.compile(pattern, regex.DOTALL)
        never = r"\n?\Z." if _AT_END.search(pattern) else "(?!)"
        self.unsettled = regex.compile(f"(?>{pattern}){never}", regex.DOTALL)
        """Never matches. It matches partially where more text could change what `pattern` finds."""


class Region(NamedTuple):
    kind: Literal["reasoning", "content", "tool_calls"]
    opening: Delimiter | None
    """None for the region that takes the text outside all others."""
    closing: Delimiter | None
    strips: bool = True
    """Whether white space at its edges is dropped."""
    joint: str = "\n"
    """What separates its text from an earlier region's of the same kind."""

    @property
    def examples(self) -> tuple[str, str]:
        opening, closing = (each.example if each else "" for each in (self.opening, self.closing))
        return opening, closing


class Element(NamedTuple):
    """What stands around an argument's value. `start` has the group `key`."""

    start: Delimiter
    end: Delimiter
    is_json: bool
    may_be_text: bool


@dataclass(frozen=True)
class Layout:
    anchor: Delimiter
    """Where the assistant's turn starts. A prompt may go on from there, and open a region."""
    regions: tuple[Region, ...]
    """Of two openings that match the same text, the earlier counts."""
    keys: tuple[str, str] = ("name", "arguments")
    """Of a call that is a JSON object."""
    element: Element | None = None

    def of_kind(self, kind: str) -> list[Region]:
        """Those that have an opening."""
        return [region for region in self.regions if region.kind == kind and region.opening]

    @functools.cached_property
    def outside(self) -> Region | None:
        return next((region for region in self.regions if region.opening is None), None)

    @functools.cached_property
    def openings(self) -> dict[Delimiter, Region]:
        return {region.opening: region for region in self.regions if region.opening}

    def can_name(self, tool: str) -> bool:
        """Whether the pattern that opens a call can match this tool's name."""
        for opening in (region.opening for region in self.of_kind("tool_calls")):
            if opening and "name" in opening.pattern.groupindex:
                match = opening.pattern.match(opening.example.replace("NAME", tool))
                return match is not None and match["name"] == tool
        return True
