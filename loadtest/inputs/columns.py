"""`--columns`, which says what a table's own columns hold."""

from collections.abc import Collection, Set

from ...core.utils.errors import SetupError
from .rows import plain_name

Columns = dict[str, str]
"""The table's headings, by what they hold."""


def parse_columns(text: str, needed: Collection[str], optional: Collection[str]) -> Columns:
    columns, example = Columns(), ",".join(f"{key}=COLUMN" for key in needed)
    usage = f"Here it takes {example}, and may add {' or '.join(f'{k}=COLUMN' for k in optional)}."
    for pair in filter(str.strip, text.split(",")):
        key, _, heading = (part.strip() for part in pair.partition("="))
        if (key := key.lower()) not in (*needed, *optional) or not plain_name(heading):
            raise SetupError(f"--columns cannot use {pair.strip()!r}. {usage}")
        if key in columns:
            raise SetupError(f"--columns gives {key} twice.")
        columns[key] = heading
    if missing := next((key for key in needed if key not in columns), None):
        raise SetupError(f"--columns lacks {missing}. {usage}")
    return columns


def has_columns(names: Set[str], headings: Collection[str]) -> bool:
    """Two are enough for a match, so that an error can name a missing third."""
    return sum(plain_name(heading) in names for heading in headings) >= min(2, len(headings))
