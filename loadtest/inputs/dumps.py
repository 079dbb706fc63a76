"""The requests that a server has dumped, with their prompts, times and sampling settings."""

import contextlib
import heapq
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from google.protobuf.json_format import ParseDict, ParseError
from pydantic import BaseModel, Field, ValidationError

from splitserve.v1.inference_pb2 import Request

from ...core.observability.dumps import VERSION, VERSION_KEY
from ...core.protocol.requests import grammar_kind, num_returned, num_running
from ...core.utils.errors import SetupError, first_line
from ...core.utils.messages import fields_of
from ..load.prompts import RecordedPrompt
from ..load.workload import RequestSpec, Workload
from .rows import Row, TruncatedLine, read_rows
from .traces import Trace

_SAMPLING_FIELDS = (
    "sampling_config",
    "logit_bias",
    "bad_words",
    "guided_decoding_params",
    "logits_post_processor_name",
    "priority",
)
_SEVERAL_SEQUENCES = (
    "num_return_sequences",
    "beam_width",
    "beam_width_array",
    "beam_search_diversity_rate",
    "length_penalty",
    "early_stopping",
)

Count = Annotated[int, Field(ge=0, lt=2**31)]


class _Line(BaseModel):
    arrival_time: Annotated[float, Field(allow_inf_nan=False)]
    outcome: str = ""
    output_tokens: Count
    cache_scope: str | None = None
    settings: dict[str, Any] | None = None
    input_token_ids: Annotated[list[Count], Field(min_length=1, fail_fast=True)]


def is_dump(path: Path) -> bool:
    """A pipe never counts as a dump, since looking would consume its first lines."""
    if not path.is_file():
        return path.is_dir()
    with contextlib.suppress(SetupError), contextlib.closing(read_rows(path)) as rows:
        first = next(rows, None)
        return first is not None and first.get(VERSION_KEY) is not None
    return False


def read_dump(path: Path, max_requests: int) -> Trace:
    """Reads the earliest arrivals of a file or a folder. Dumps are written in order of ending."""
    left_out = Counter[str]()
    lines = _replayable(path, left_out)
    found = heapq.nsmallest(max_requests + 1, lines, key=lambda pair: pair[0].arrival_time)
    if not found:
        only = f", only lines {' or '.join(left_out)}" if left_out else ""
        raise SetupError(f"{path} has no dumped request to send{only}.")
    requests, num_forking = [], 0
    for line, row in found[:max_requests]:
        settings = _settings(line, row)
        num_forking += num_running(settings) > 1
        requests.append(_spec(line, settings, line.arrival_time - found[0][0].arrival_time))
    notes = [f"Left out lines {reason}: {count:,}." for reason, count in left_out.items()]
    if num_forking:
        notes.append(f"Requests for several sequences or beams, sent for one: {num_forking:,}.")
    return Trace("splitserve", Workload(tuple(requests)), notes, len(found) > max_requests)


def _replayable(path: Path, left_out: Counter[str]) -> Iterator[tuple[_Line, Row]]:
    for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
        try:
            for row in read_rows(file):
                line = _parse(row)
                if line.outcome == "handed_off":
                    left_out["of a context phase, whose generation phase is sent whole"] += 1
                elif not line.output_tokens:
                    left_out["with no output, as embeddings and early failures have"] += 1
                else:
                    yield line, row
        except TruncatedLine:
            left_out["that were cut off at the end of a file"] += 1


def _parse(row: Row) -> _Line:
    if (version := row.get(VERSION_KEY)) is None:
        raise row.error(f"it has no {VERSION_KEY}, so it is not from a dump")
    if str(version) not in (str(VERSION), str(float(VERSION))):
        raise row.error(
            f"{VERSION_KEY} is {str(version)[:20]}, and this splitserve reads {VERSION}"
        )
    cells = {name: value for name in _Line.model_fields if (value := row.get(name)) is not None}
    try:
        return _Line.model_validate(cells)
    except ValidationError as error:
        problem = error.errors()[0]
        raise row.error(f"{problem['loc'][0]} is not valid ({problem['msg']})") from None


def _settings(line: _Line, row: Row) -> Request:
    try:
        return ParseDict(line.settings or {}, Request())
    except ParseError as error:
        raise row.error(f"settings is not valid ({first_line(error)[:200]})") from None


def _spec(line: _Line, dumped: Request, time_s: float) -> RequestSpec:
    """The output's length is fixed at the dumped one, so no other stop condition is sent."""
    length = math.ceil(line.output_tokens / max(1, dumped.best_of, num_returned(dumped)))
    settings = Request(
        ignore_eos=grammar_kind(dumped) is None, **fields_of(dumped, _SAMPLING_FIELDS)
    )
    for name in _SEVERAL_SEQUENCES:
        settings.sampling_config.ClearField(name)
    prompt = RecordedPrompt(line.input_token_ids, line.cache_scope or "", settings)
    return RequestSpec(prompt, length, time_s)
