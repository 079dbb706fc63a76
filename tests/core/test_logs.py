import asyncio
import io
import json
import logging
import os
import threading
from unittest import mock

import pytest
from fleets import wait_until

from splitserve.core.config.settings import ServerSettings
from splitserve.core.observability import dumps
from splitserve.core.observability.records import RequestRecord
from splitserve.core.observability.request_log import RequestLog
from splitserve.core.utils import errors, logs
from splitserve.core.utils.errors import SetupError
from splitserve.v1.inference_pb2 import PerfMetrics, Request
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest

HOSTILE = 'a\n12:00:00 ERROR b\r\x1b[2J\x85\u2028"\ud800 é'
RECORD = RequestRecord(
    7, Request(input_token_ids=[1] * 100), PerfMetrics(arrival_time=1), 5, 0, "stop"
)


@pytest.mark.parametrize("formatter", [logs.PlainFormatter(), logs.JsonFormatter("router")])
def test_a_record_is_one_line_with_its_request_s_id(formatter):
    # Apart from pytest's handlers, whose reports cannot carry a lone surrogate between processes.
    logger, handler = logging.Logger("test"), logging.StreamHandler(text := io.StringIO())
    handler.setFormatter(formatter)
    logger.addHandler(handler)
    with logs.request_log_context(1234):
        logger.warning("%s", HOSTILE, extra={"fields": {"label": HOSTILE}})
    try:
        raise ValueError("5ecret")
    except ValueError as error:
        with mock.patch.object(errors, "logger", logger):
            errors.internal(error, 5678)
        logger.exception("About none")
    first, second, third = text.getvalue().splitlines()
    assert all(line.isprintable() for line in (first, second, third))
    assert ("1234" in first, "5678" in second, "5678" in third) == (True, True, False)
    assert [logs.read_line(line)[0] for line in (first, second)] == ["WARNING", "ERROR"]
    if isinstance(formatter, logs.JsonFormatter):
        assert json.loads(first)["message"] == json.loads(first)["label"] == HOSTILE


def dumping(folder, **settings):
    settings = ServerSettings(output_dir=str(folder), dump_requests_folder="d", **settings)
    return RequestLog(settings, "router")


def configure(log, **fields):
    return asyncio.run(log.configure(ConfigureLoggingRequest(**fields)))


def test_a_dump_is_cut_into_files_and_stops_at_its_limit(tmp_path):
    log = dumping(tmp_path, dump_requests_threshold=2, dump_requests_max_bytes=1900)
    for _ in range(20):
        log.observe(RECORD)
    state, files = configure(log, dump_requests_folder=""), sorted(tmp_path.glob("d/*"))
    assert [len(file.read_text().splitlines()) for file in files] == [2, 2, 1]
    assert sum(file.stat().st_size for file in files) <= 1900
    assert (state.num_dumped, "dump_requests_max_bytes" in state.dump_problem) == (5, True)


@pytest.mark.platform("linux")
def test_a_full_disk_turns_the_dump_off_until_it_is_asked_for_again(tmp_path, monkeypatch, caplog):
    log, real_open = dumping(tmp_path), os.open
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", lambda *arguments: real_open("/dev/full", os.O_WRONLY))
        log.observe(RECORD)
        log.observe(RECORD)
        wait_until(lambda: configure(log).dump_problem)
    assert configure(log).dump_requests_folder == ""
    assert caplog.text.count("No space left on device") == 1
    assert configure(log, dump_requests_folder="d").dump_problem == ""
    log.observe(RECORD)
    assert configure(log, dump_requests_folder="").num_dumped == 1


def test_a_stuck_disk_holds_nothing_up_and_its_queue_is_bounded(tmp_path, monkeypatch):
    log, real_open, is_unstuck = dumping(tmp_path), os.open, threading.Event()
    monkeypatch.setattr(dumps, "MAX_QUEUED_BYTES", 10_000)
    monkeypatch.setattr(
        os, "open", lambda *arguments: is_unstuck.wait(20) and real_open(*arguments)
    )
    for _ in range(50):
        log.observe(RECORD)
    is_unstuck.set()
    state = configure(log, dump_requests_folder="")
    assert (state.num_dumped, state.num_dropped) == (5, 45)


def test_a_folder_outside_output_dir_stops_the_start(tmp_path):
    with pytest.raises(SetupError, match=r"dump_requests_folder is '\.\./d', which is not under"):
        RequestLog(ServerSettings(output_dir=str(tmp_path), dump_requests_folder="../d"), "router")
