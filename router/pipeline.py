"""The one path behind every front end: tokenize, validate, dispatch, detokenize."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.v1.inference_pb2 import Request, Result

from ..core import requests
from ..core.errors import invalid
from ..core.settings import Settings
from .dispatch import Dispatcher
from .membership import Membership
from .output import OutputBuilder
from .tokenizer import Tokenizer

_MAX_INLINE_CHARACTERS = 1024  # longer text is tokenized off the event loop


class Router:
    def __init__(self, settings: Settings) -> None:
        self.members = Membership(settings)
        self._dispatcher = Dispatcher(self.members, settings)

    async def generate(self, request_id: int, request: Request) -> AsyncGenerator[Result]:
        """Fills in the request's `input_token_ids`, `max_tokens` and seed along the way."""
        arrival_time = time.time()
        tokenizer, limits = self.members.model.tokenizer, self.members.limits()
        await _tokenize(request, tokenizer, limits)
        requests.validate_request(request, limits)
        requests.fill_defaults(request, limits)
        output = OutputBuilder(request, tokenizer, arrival_time)

        forwarded = requests.without_text(request)
        forwarded.output_config.return_perf_metrics = True  # they mark a worker's summary
        last = None
        async with aclosing(self._dispatcher.run(request_id, forwarded)) as results:
            async for result in results:
                output.complete(result)
                last = result
                if output.has_hit_stop_string:
                    break
                if not result.is_final:
                    yield result
        assert last is not None
        self.members.is_in_service = True
        yield last  # only now, so that the workers are let go however slow the client is


async def _tokenize(request: Request, tokenizer: Tokenizer, limits: requests.Limits) -> None:
    truncates = request.HasField("truncate_prompt_tokens")
    if truncates and request.truncate_prompt_tokens < 1:
        problem = f"must be at least 1, not {request.truncate_prompt_tokens}"
        raise invalid("truncate_prompt_tokens", problem)
    if request.stop and tokenizer.backend is None:
        raise invalid("stop", "cannot be used, because the model has no tokenizer")
    if request.HasField("prompt"):
        text = request.prompt
        if request.input_token_ids:
            raise invalid("prompt", "cannot be given along with input_token_ids")
        if not text:
            raise invalid("prompt", "is empty: a prompt needs at least 1 token")
        if truncates:  # only the end matters. Twice its length keeps the cut far from it.
            num_kept = min(request.truncate_prompt_tokens, limits.max_seq_len)
            text = text[-2 * num_kept * tokenizer.max_token_length - _MAX_INLINE_CHARACTERS :]
        elif len(text) > limits.max_seq_len * tokenizer.max_token_length > 0:
            context = f"the maximum context length is {limits.max_seq_len} tokens"
            raise requests.too_long("prompt", f"has {len(text)} characters, but {context}")
        adds_special = request.add_special_tokens or not request.HasField("add_special_tokens")
        if len(text) <= _MAX_INLINE_CHARACTERS:
            token_ids = tokenizer.encode(text, adds_special)
        else:
            token_ids = await asyncio.to_thread(tokenizer.encode, text, adds_special)
        request.input_token_ids.extend(token_ids)
    if truncates:
        del request.input_token_ids[: -request.truncate_prompt_tokens]
