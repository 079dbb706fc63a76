"""How to word a request so that a server accepts it. Servers differ, so this is found by trial."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..load.prompts import Prompt
from ..load.records import Unserved

# Fields that we can do without: each one's value, and what is lost with it.
_OPTIONAL_FIELDS: dict[str, tuple[Any, str | None]] = {
    "temperature": (0, "it samples as it likes"),
    "ignore_eos": (True, "outputs may end early"),
    "stream_options": ({"include_usage": True}, "token counts may be those of chunks"),
    "return_token_ids": (True, None),
    "return_perf_metrics": (True, None),
}
WORDING_STATUSES = (400, 422, 500, 501)  # any other is not about the wording


@dataclass(frozen=True)
class Dialect:
    is_chat: bool
    needs_text: bool
    fields: Mapping[str, Any]  # over all others. One that is None is left out.
    length_field: str = "max_tokens"
    optional_fields: tuple[str, ...] = tuple(_OPTIONAL_FIELDS)

    def body(
        self, prompt: Prompt, max_tokens: int, own: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """`own` has the settings of this request alone."""
        if self.is_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        body = {"messages" if self.is_chat else "prompt": prompt, self.length_field: max_tokens}
        body |= {name: _OPTIONAL_FIELDS[name][0] for name in self.optional_fields}
        if own:
            body |= {**own, "ignore_eos": None} if "response_format" in own else own
        body |= {"stream": True, **self.fields}
        return {name: value for name, value in body.items() if value is not None}

    def losses(self) -> list[str]:
        return [
            f"The server refuses {name}, so {loss}."
            for name, (_, loss) in _OPTIONAL_FIELDS.items()
            if loss and name not in self.optional_fields
        ]


async def negotiate(wanted: Dialect, attempt: Callable[[Dialect], Awaitable[None]]) -> Dialect:
    """The dialect nearest to `wanted` that `attempt` does not raise `Unserved` for."""
    refusals: list[Unserved] = []

    async def is_accepted(dialect: Dialect) -> bool:
        try:
            await attempt(dialect)
        except Unserved as refusal:
            if refusal.status not in (*WORDING_STATUSES, None):
                raise
            refusals.append(refusal)
            return False
        return True

    fallback = replace(wanted, needs_text=True)
    if wanted.is_chat:
        fallback = replace(wanted, length_field="max_completion_tokens")
    for full in (wanted, fallback):
        if await is_accepted(full):
            return full
        dialect = replace(full, optional_fields=())
        if await is_accepted(dialect):
            for name in _OPTIONAL_FIELDS:
                richer = replace(dialect, optional_fields=(*dialect.optional_fields, name))
                dialect = richer if await is_accepted(richer) else dialect
            return dialect
    raise refusals[1]  # of the plainest request in the form that was asked for
