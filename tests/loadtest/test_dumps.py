"""Reading a server's dump. tests/fleet/observability/test_logging.py replays a real one."""

import json

import pytest
from foreign_server import answer_plainly, refusal
from typer.testing import CliRunner

from splitserve.cli.main import app
from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.inputs.dumps import is_dump, read_dump


def line(arrival_time=0, **fields):
    usual = {"splitserve_dump": 1, "output_tokens": 6, "input_token_ids": [1, 2, 3]}
    return json.dumps(usual | {"arrival_time": arrival_time} | fields) + "\n"


def bench(*flags):
    return CliRunner().invoke(app, ["bench", *map(str, flags)], catch_exceptions=False)


def test_a_folder_s_first_arrivals_are_taken_whatever_order_they_ended_in(tmp_path):
    three = {"sampling_config": {"num_return_sequences": 3}}
    (tmp_path / "a.jsonl").write_text(line(14) + line(12, settings=three) + line(9)[:30])
    (tmp_path / "b.jsonl").write_text(line(8, outcome="handed_off") + line(10) + line(11.5))
    (tmp_path / "c.jsonl").write_text(line(7, output_tokens=0))
    (tmp_path / "d.jsonl").touch()
    trace = read_dump(tmp_path, 3)
    assert [(j.time_s, j.max_tokens) for j in trace.workload.requests] == [(0, 6), (1.5, 6), (2, 2)]
    assert trace.has_more
    assert [note[-3:] for note in trace.notes] == [" 1."] * 4


def test_a_dump_may_be_one_array(tmp_path):
    (path := tmp_path / "dump").write_text(f"[{line(3)},{line(5)}]")
    assert is_dump(path)
    assert [spec.time_s for spec in read_dump(path, 9).workload.requests] == [0, 2]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (line(splitserve_dump=2), "line 1: splitserve_dump is 2, and this splitserve reads 1"),
        (line() + line()[:30] + "\n" + line(), "line 2: this is not one whole JSON object"),
        (line() + '{"prompt": "Hi"}', "line 2: it has no splitserve_dump"),
        (line(input_token_ids=[-1]), "line 1: input_token_ids is not valid"),
        (line("noon"), "line 1: arrival_time is not valid"),
        (line(settings={"top_q": 1}), "line 1: settings is not valid .*top_q"),
        (line(output_tokens=0), "no dumped request to send, only lines with no output"),
    ],
)
def test_a_bad_dump_is_refused_with_its_line(tmp_path, text, problem):
    (tmp_path / "dump").write_text(text)
    with pytest.raises(SetupError, match=problem):
        read_dump(tmp_path / "dump", 10)


def test_another_server_gets_the_settings_that_it_takes(tmp_path, server):
    async def answer(request, body):
        is_known = body.keys().isdisjoint({"min_p", "cache_salt"})
        return await answer_plainly(request, body) if is_known else refusal(400, "Unknown field.")

    server.answer, server.models[0]["max_model_len"] = answer, 8
    sampling = {"top_p": 0.9, "min_p": 0.1, "seed": str(2**64 - 1), "min_tokens": 50}
    (tmp_path / "dump").write_text(line(settings={"sampling_config": sampling}))
    result = bench("--url", server.url, "--trace", tmp_path / "dump", "--warm-up", 0)
    wanted = {"prompt": [1, 2, 3], "temperature": 1, "top_p": 0.9, "seed": -1}
    assert server.bodies[-1].items() >= (wanted | {"max_tokens": 5, "min_tokens": 5}).items()
    assert (result.exit_code, "refuses min_p, cache_salt" in result.stdout) == (0, True)
    with pytest.raises(SetupError, match="--chat cannot be used with a dump"):
        bench("--url", server.url, "--trace", tmp_path, "--chat")
