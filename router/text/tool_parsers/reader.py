"""What reads one format's calls from a reply."""

from typing import TYPE_CHECKING

from .cursor import Cursor, Reading
from .ledger import Ledger

if TYPE_CHECKING:
    from .format import CallFormat


class Reader:
    def __init__(self, form: "CallFormat", cursor: Cursor, ledger: Ledger, is_draft: bool) -> None:
        self.form = form
        self.cursor = cursor
        self.ledger = ledger
        self.is_draft = is_draft

    def read(self, is_bare: bool) -> Reading[None]:
        """A group of calls, from its opening, or if it `is_bare` from the format's `bare_start`.

        It reads at least a character, and may raise `MalformedError`.
        """
        raise NotImplementedError

    def has_finished(self) -> Reading[bool]:
        """Whether the model ends its reply here, which is as good as a closing tag."""
        return (yield from self.cursor.is_at_end()) and not self.cursor.is_cut
