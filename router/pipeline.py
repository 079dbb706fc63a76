"""The one path behind every front end: tokenize, validate, dispatch, detokenize."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.v1.inference_pb2 import AbortRequest, ModelInfo, Request, Result

from ..core import requests
from ..core.errors import RequestError, invalid
from ..core.limits import MAX_DETOKENIZED, Limits
from ..core.settings import Settings
from ..core.tickets import Ticket, Tickets
from ..core.validation import validate_request
from ..core.validation.checks import check_count, check_token_ids
from . import tools
from .best_of import keep_best
from .dispatch import Dispatcher
from .journey import Journey
from .membership import Membership
from .output import OutputBuilder
from .prompts import add_bad_words, tokenize_prompt


class Router:
    """A `Backend`."""

    def __init__(self, settings: Settings) -> None:
        self.members = Membership(settings)
        self.tickets = Tickets()
        self._dispatcher = Dispatcher(self.members, settings)

    async def prepare(self, request: Request) -> None:
        tokenizer, limits = self.members.model.tokenizer, self.members.limits()
        await tokenize_prompt(request, tokenizer, limits)
        add_bad_words(request, tokenizer)
        tools.enforce_choice(request, tokenizer)
        requests.drop_padding(request, limits)
        try:
            validate_request(request, limits)
        except RequestError as error:
            raise tools.blame_tools(error, request) from None
        requests.fill_defaults(request, limits)

    def run(self, ticket: Ticket, request: Request) -> AsyncGenerator[Result]:
        forwarded = requests.for_worker(request)
        forwarded.output_config.return_perf_metrics = True  # they mark a worker's summary
        if request.best_of <= requests.num_returned(request):
            return self._run(Journey(ticket, forwarded), request)
        forwarded.sampling_config.num_return_sequences = request.best_of
        forwarded.output_config.return_log_probs = True
        results = self._run(Journey(ticket, forwarded), request)
        return results if requests.is_context_only(request) else keep_best(results, request)

    def abort(self, request: AbortRequest) -> int:
        count = self.tickets.cancel(request)
        if request.request_id and not count:  # it may be a context-only request's, with a lease
            for worker in self.members.workers:
                worker.end_lease(request.request_id)
        return count

    def limits(self) -> Limits:
        return self.members.limits()

    def model_info(self) -> ModelInfo:
        model, limits, info = self.members.model, self.members.limits(), ModelInfo()
        info.CopyFrom(model.first_worker.model)
        info.name, info.max_seq_len = model.name, limits.max_seq_len
        info.max_beam_width = limits.max_beam_width
        info.logits_post_processor_names[:] = sorted(limits.processor_names)
        return info

    async def tokenize(self, request: Request) -> None:
        if not request.messages and not request.HasField("prompt"):
            raise invalid("prompt", "is required, or else messages")
        await tokenize_prompt(request, self.members.model.tokenizer, limits=None)

    def detokenize(self, token_ids: list[int]) -> str:
        tokenizer = self.members.model.tokenizer
        if tokenizer.backend is None:
            raise invalid("token_ids", "have no text, because the model has no tokenizer")
        check_count("token_ids", token_ids, MAX_DETOKENIZED)
        check_token_ids("token_ids", token_ids, self.members.limits())
        return tokenizer.decode(token_ids)

    async def _run(self, journey: Journey, request: Request) -> AsyncGenerator[Result]:
        output = OutputBuilder(request, self.members.model.tokenizer, journey)
        last = None
        try:
            async with aclosing(self._dispatcher.run(journey)) as results:
                async for result in results:
                    if not output.complete(result):
                        continue
                    if result.is_final:
                        last = result
                        break
                    yield result
        except RequestError as error:
            raise tools.blame_tools(error, request) from None
        assert last is not None
        self.members.is_in_service = True
        yield last  # only now, so that the workers are let go however slow the client is
