"""One sequence's calls, into its results."""

from splitserve.v1.inference_pb2 import Request, Result

from ...core.protocol.results import as_delta
from . import tools
from .tokenizer import Tokenizer
from .tool_parsers.ledger import Schemas
from .tool_parsers.parser import CallParser


class CallRules:
    """What a request's tools mean for each of its sequences."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.form = tokenizer.call_format
        self.schemas = Schemas({tool.name: tool.parameters for tool in request.tools})
        self.most = None if tools.may_call_many(request, tokenizer) else 1
        self.ends_at_call = self.most == 1 and not tools.must_call(request)
        self.enforced = tools.strict_names(request)
        self.is_streamed = request.streaming


class SequenceCalls:
    """Calls that end the reasoning count too, if the model ends its reply without closing that."""

    def __init__(self, rules: CallRules, name: str) -> None:
        self._form, self._most, self._ends_at_call = rules.form, rules.most, rules.ends_at_call
        form, schemas = rules.form, rules.schemas
        self._parser = CallParser(form, schemas, rules.enforced, ends_at_call=rules.ends_at_call)
        self._drafts = CallParser(form, schemas, is_draft=True)
        self._name = name
        self._is_streamed = rules.is_streamed
        self._num_sent = 0
        self._is_reasoning_closed = False
        self._is_cut: bool | None = None  # until the end

    @property
    def is_full(self) -> bool:
        """Whether the reply ends here, because it may have no more."""
        return self._ends_at_call and bool(self._parser.calls)

    def add(self, text: str) -> str:
        """Returns what is known by now to be no call."""
        return self._parser.add(text)

    def close_reasoning(self) -> None:
        self._is_reasoning_closed = True

    def flush(self, has_finished: bool, stop: str | None) -> str:
        """`has_finished` if a token of the model's ended the reply, and no limit."""
        closing = self._form.closing
        self._is_cut = not (has_finished if stop is None else closing and closing in stop)
        return self._parser.flush(self._is_cut)

    def add_to(self, result: Result) -> None:
        """Those that are new. Its reasoning loses what may yet turn out to be calls."""
        result.reasoning = self._drafts.add(result.reasoning)
        parser = self._parser
        if self._is_reasoning_closed or self._is_cut is not None:
            result.reasoning += self._drafts.flush(self._is_reasoning_closed or bool(self._is_cut))
            parser = self._drafts if self._drafts.calls else parser
        for name, arguments in parser.calls[self._num_sent : self._most]:
            index, self._num_sent = self._num_sent, self._num_sent + 1
            call = result.tool_calls.add(name=name, arguments=arguments, index=index)
            call.id = self._id_of(index)
            if self._is_streamed and parser is self._drafts:
                result.tool_call_deltas.append(as_delta(call))
        for delta in self._parser.take_deltas() if self._is_streamed else ():
            if self._most is None or delta.index < self._most:
                delta.id = delta.name and self._id_of(delta.index)
                result.tool_call_deltas.append(delta)

    def _id_of(self, index: int) -> str:
        return f"call_{self._name}_{index}"
