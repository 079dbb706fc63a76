"""Virtual tokens: ids past the vocabulary, which stand for the rows of a table of embeddings.

The table is a request's own, or a tuned prompt's. `input_embeds` is a prompt of nothing else.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.inference_pb2 import Request

from ..config.limits import Limits
from ..protocol.checks import check_finite, check_size, refuse_beside
from ..protocol.requests import count_virtual_tokens, table_of
from ..utils.errors import invalid
from ..utils.hashing import with_content
from ..utils.tensors import from_tensor
from .adapter import check_takes_embeddings

_TABLE = "prompt_tuning_config.embedding_table"


class Embeddings(NamedTuple):
    first_id: int
    rows: NDArray[np.float32]

    @classmethod
    def of(cls, request: Request, vocab_size: int) -> Self | None:
        """The embedding table of a prepared request, if it has one."""
        table = table_of(request)
        return None if table is None else cls(vocab_size, from_tensor(table))

    def offsets_in(self, token_ids: Iterable[int]) -> list[int]:
        return [offset for offset, each in enumerate(token_ids) if each >= self.first_id]

    def rows_for(self, token_ids: Iterable[int]) -> NDArray[np.float32]:
        """The embeddings of the virtual tokens among `token_ids`."""
        return self.rows[[each - self.first_id for each in token_ids if each >= self.first_id]]

    def mix_into(self, parent: bytes, token_ids: Iterable[int]) -> bytes:
        """A block's parent hash, with the embeddings of its virtual tokens mixed in."""
        return with_content(parent, self.rows_for(token_ids).tobytes())


def place_virtual_tokens(request: Request, limits: Limits) -> None:
    """Validate a request's embeddings, and put their ids in its prompt. It is idempotent."""
    if request.HasField("input_embeds"):
        param = "input_embeds"
        _take_input_embeds(request, limits)
    elif (table := table_of(request)) is not None:
        param = "prompt_tuning_config"
        check_takes_embeddings(param, limits)
        check_size(_TABLE, table)
        check_finite(_TABLE, table, None, limits.hidden_size)
    elif count_virtual_tokens(request):
        param = "a tuned prompt"
    else:
        return
    if table_of(request) is not None and request.lora_config.entry.num_virtual_tokens:
        raise invalid(param, "cannot be used with an adapter that is a tuned prompt")
    config = request.output_config
    refuse_beside(
        f"{param}, whose virtual tokens have no text and no probability",
        prompt_top_log_probs=config.HasField("prompt_top_log_probs"),
        include_input_in_output=config.include_input_in_output,
    )
    if max(request.input_token_ids, default=0) < (first_id := limits.vocab_size):
        request.input_token_ids[:0] = range(first_id, first_id + count_virtual_tokens(request))


def _take_input_embeds(request: Request, limits: Limits) -> None:
    check_takes_embeddings("input_embeds", limits)
    refuse_beside(
        "input_embeds",
        input_token_ids=request.input_token_ids,
        prompt_tuning_config=request.HasField("prompt_tuning_config"),
        truncate_prompt_tokens=request.truncate_prompt_tokens,
        session_params=request.HasField("session_params"),
    )
    check_size("input_embeds", request.input_embeds)
    check_finite("input_embeds", request.input_embeds, None, limits.hidden_size)
    request.prompt_tuning_config.embedding_table.CopyFrom(request.input_embeds)
    request.ClearField("input_embeds")
