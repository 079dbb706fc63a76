"""Taking calls out of text that arrives in pieces. What turns out to be no call stays text."""

import contextlib
import json
from collections.abc import Container, Mapping

from ..stop_strings import start_of_partial_match
from .format import MALFORMED, CallFormat, Json


class CallParser:
    def __init__(
        self, form: CallFormat, schemas: Mapping[str, str], enforced: Container[str] = ()
    ) -> None:
        """`schemas` has each tool's `parameters`, by its name. Some may be `enforced`."""
        self.calls: list[tuple[str, str]] = []
        """Each whole call's name and arguments."""
        self._form = form
        self._schemas = schemas
        self._enforced = enforced
        self._held = ""  # white space, which belongs to a call that it touches, and then a group
        self._has_passed = False

    def add(self, text: str) -> str:
        self._held += text
        form, passed = self._form, ""
        while (start := self._find_start()) is not None:
            may_end = text and form.may_end(self._held, len(text))
            if not may_end or (length := form.find_end(self._held[start:])) is None:
                return passed + self._pass_up_to(start)
            if calls := self._read(self._held[start + len(form.opening) : start + length]):
                passed += self._held[:start].rstrip()
                self.calls += calls
            else:
                passed += self._held[: start + length]
            self._held, self._has_passed = self._held[start + length :], True
        end = start_of_partial_match(self._held, form.opening) if form.opening else len(self._held)
        return passed + self._pass_up_to(end)

    def flush(self) -> str:
        return self._held if self._held.strip() or not self.calls else ""

    def _find_start(self) -> int | None:
        if self._form.opening:
            start = self._held.find(self._form.opening)
            return start if start >= 0 else None
        is_json = not self._has_passed and self._held.lstrip().startswith("{")
        return self._held.index("{") if is_json else None

    def _pass_up_to(self, end: int) -> str:
        passed = self._held[:end].rstrip()
        self._held = self._held[len(passed) :]
        self._has_passed |= bool(passed)
        return passed

    def _read(self, group: str) -> list[tuple[str, str]]:
        with contextlib.suppress(*MALFORMED):
            calls = self._form.read(group)
            if all(name in self._schemas and isinstance(own, dict) for name, own in calls):
                return [(name, self._as_text(name, arguments)) for name, arguments in calls]
        return []

    def _as_text(self, name: str, arguments: Json) -> str:
        typed = self._form.typed(arguments, self._schemas[name], name in self._enforced)
        text = json.dumps(typed, ensure_ascii=False, allow_nan=False)
        return text.encode(errors="backslashreplace").decode()  # JSON may hold half a character
