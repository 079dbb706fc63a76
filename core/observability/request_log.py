"""Logging and dumping requests. `ConfigureLogging` changes both at run time."""

import logging
import os
from typing import Any, get_args

from google.protobuf.json_format import MessageToDict
from grpc import StatusCode

from splitserve.v1.logging_pb2 import ConfigureLoggingRequest, LoggingState

from ..config.settings import LogLevel, ServerSettings
from ..protocol.checks import check_range
from ..protocol.requests import count_virtual_tokens, has_media
from ..tenancy.tenants import current_tenant
from ..utils import logs
from ..utils.errors import RequestError, SetupError, invalid
from ..utils.messages import fields_of
from ..utils.output_dir import make_folder
from .dumps import Dump
from .records import RequestRecord

logger = logging.getLogger(__name__)
_request_logger = logging.getLogger("splitserve.requests")
_request_logger.setLevel(logging.INFO)  # `log_requests` alone decides

_FOLDER = "dump_requests_folder"
_SWITCHES = ("log_level", "log_requests", "log_requests_level", "dump_requests_threshold")
_WITH_SETTINGS, _WITH_PROMPT_START, _WITH_PROMPT = 1, 2, 3
_START_LENGTH = 256  # characters, or token ids
_PARAM_LENGTH = 64  # a client may have made the name up


class RequestLog:
    def __init__(self, settings: ServerSettings, server: str) -> None:
        """`server` is `router`, or a worker's id."""
        self._settings = settings
        self._server = server
        self._now = LoggingState(**{name: getattr(settings, name) for name in _SWITCHES})
        self._dump: Dump | None = None  # the latest, which may have ended
        try:
            self._switch_dump(settings.dump_requests_folder or "")
        except RequestError as error:
            raise SetupError(error.message) from None

    def observe(self, record: RequestRecord, is_dumped_elsewhere: bool = False) -> None:
        """The `Observer` that logs and dumps a finished request."""
        if self._now.log_requests:
            fields = {"server": self._server} | _describe(record, self._now.log_requests_level)
            with logs.request_log_context(record.request_id):
                _request_logger.info("Ended.", extra={"fields": fields})
        if self._open_dump is None or is_dumped_elsewhere:
            return
        # Their ids mean nothing without the embeddings.
        if not count_virtual_tokens(record.request) and not has_media(record.request):
            self._open_dump.add(record)

    def log_refusal(self, error: RequestError | None, **fields: Any) -> None:
        """Log a refused call, without the error's message, which may quote the request."""
        if self._now.log_requests:
            if error is not None:
                fields["error"] = error.status.name
                fields |= {"param": error.param[:_PARAM_LENGTH], "reason": error.reason}
            fields["tenant"] = current_tenant.get().name
            known = {name: value for name, value in fields.items() if value}
            _request_logger.info("Refused.", extra={"fields": {"server": self._server} | known})

    async def configure(self, request: ConfigureLoggingRequest) -> LoggingState:
        """Apply the whole request, or raise and change nothing."""
        check_logging(request)
        earlier = self._open_dump
        if request.HasField(_FOLDER):
            self._switch_dump(request.dump_requests_folder)
        for name, value in fields_of(request, _SWITCHES).items():
            setattr(self._now, name, value.lower() if name == "log_level" else value)
        logs.set_level(self._now.log_level)
        if self._dump is not None:
            self._dump.requests_per_file = self._now.dump_requests_threshold
        if changes := fields_of(request, (*_SWITCHES, _FOLDER)):
            fields = {"server": self._server} | changes
            logger.info("Logging has changed.", extra={"fields": fields})
        if earlier is not None and earlier is not self._open_dump:
            await earlier.close()
        return self._state()

    @property
    def _open_dump(self) -> Dump | None:
        return self._dump if self._now.dump_requests_folder else None

    def _switch_dump(self, name: str) -> None:
        """Dump into the folder `name`, or stop if that is empty. The same folder keeps its dump."""
        if name:
            folder = make_folder(self._settings.output_dir, name, _FOLDER)
            if not os.access(folder, os.W_OK | os.X_OK):
                message = f"{_FOLDER} is {folder}, which this server may not write in."
                raise RequestError(StatusCode.FAILED_PRECONDITION, message, _FOLDER)
            dump, limit = self._open_dump, self._settings.dump_requests_max_bytes
            if dump is None or dump.problem or dump.folder != folder:
                self._dump = Dump(folder, self._server, self._now.dump_requests_threshold, limit)
            name = str(folder)
        self._now.dump_requests_folder = name

    def _state(self) -> LoggingState:
        state = LoggingState(**fields_of(self._now))
        if (dump := self._dump) is not None:
            state.num_dumped, state.num_dropped = dump.num_written, dump.num_dropped
            if dump.problem:
                state.dump_requests_folder, state.dump_problem = "", dump.problem
        return state


def check_logging(request: ConfigureLoggingRequest) -> None:
    levels = get_args(LogLevel)
    if request.HasField("log_level") and request.log_level.lower() not in levels:
        raise invalid("log_level", f"is {request.log_level[:32]!r}, not one of {', '.join(levels)}")
    check_range("log_requests_level", request.log_requests_level, 0, _WITH_PROMPT)
    if request.HasField("dump_requests_threshold"):
        check_range("dump_requests_threshold", request.dump_requests_threshold, 1, 2**31 - 1)


def _describe(record: RequestRecord, level: int) -> dict[str, Any]:
    request, metrics = record.request, record.metrics
    fields: dict[str, Any] = {
        "outcome": record.outcome,
        "prompt_tokens": len(request.input_token_ids),
        "cached_tokens": record.cached_tokens,
        "output_tokens": record.num_output_tokens,
    }
    if request.tenant.name:
        fields["tenant"] = request.tenant.name
    if record.prompt_index:
        fields["prompt_index"] = record.prompt_index
    if record.error is not None:  # whose message may quote the prompt
        fields["error"] = record.error.status.name
    for name, time in (("ttft_ms", metrics.first_token_time), ("e2e_ms", metrics.last_token_time)):
        if time:
            fields[name] = round(1000 * (time - metrics.arrival_time), 1)
    fields |= fields_of(metrics, ("context_server", "generation_server", "transport", "migrations"))
    if level >= _WITH_SETTINGS:
        if request.HasField("lora_config"):
            fields["adapter"] = request.lora_config.name or request.lora_config.task_id
        sampling = MessageToDict(request.sampling_config, preserving_proto_field_name=True)
        fields |= {"max_tokens": request.max_tokens, "sampling_config": sampling}
        if request.label:
            fields["label"] = request.label[:_START_LENGTH]
    if level >= _WITH_PROMPT_START:
        name = "prompt" if request.prompt else "input_token_ids"
        fields[name] = getattr(request, name)[: None if level == _WITH_PROMPT else _START_LENGTH]
    return fields
