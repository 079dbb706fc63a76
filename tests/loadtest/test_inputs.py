import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.inputs.prompt_files import read_prompts
from splitserve.loadtest.inputs.traces import read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + (
    "2023-11-16 11:59:58.5000000,374,44\n"
    "2023-11-16 12:00:00.7500000,1396,109\n"
    "2023-11-16 13:00:01.0000000,12091,1\n"
)
REQUESTS = [(0, 374, 44), (2.25, 1396, 109), (3602.5, 12091, 1)]
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def mooncake(*rows):
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    return lines(*(dict(zip(keys, row, strict=False)) for row in rows))


def rows_of(trace):
    return [
        (spec.time_s, spec.prompt.num_tokens, spec.max_tokens) for spec in trace.workload.requests
    ]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(content):
        path = tmp_path_factory.getbasetemp() / "input.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("Azure", AZURE),
        ("BurstGPT", BURSTGPT + "".join(f"{t + 5},GPT-4,{i},{o},0,API\n" for t, i, o in REQUESTS)),
        ("Mooncake", mooncake(*((1000 * t, i, o) for t, i, o in REQUESTS))),
    ],
)
def test_the_format_is_known_by_its_content(saved, name, content):
    trace = read_trace(saved(content), 10)
    assert (trace.format, rows_of(trace), trace.notes) == (name, REQUESTS, [])


SEMICOLONS = AZURE.replace(",", ";")
RESAVED = {
    "bom and crlf": "\ufeff" + AZURE.replace("\n", "\r\n"),
    "utf-16 with tabs": AZURE.replace(",", "\t").encode("utf-16"),
    "title in cp1252": "Requêtes, Context tokens\n\n".encode("cp1252") + AZURE.encode(),
    "sep line": "sep=;\n" + SEMICOLONS,
    "header in words": AZURE.replace(HEADER, "Timestamp (UTC), context_tokens,Generated Tokens \n"),
    "empty rows": AZURE.replace("\n", "\n,,\n \n"),
    "units and totals": AZURE.replace(HEADER, HEADER + ",tokens,tokens\n") + "Total,13861,154\n",
    "quoted thousands": AZURE.replace("1396", '"1,396"').replace("374", "374.0"),
    "german": SEMICOLONS.replace(".", ",")
    .replace("2023-11-16", "16.11.2023")
    .replace("1396", "1.396"),
    "spaced thousands": SEMICOLONS.replace("12091", "12\u202f091"),
    "american": AZURE.replace("2023-11-16", "11/16/23")
    .replace(",374", " AM,374")
    .replace(",1396", " PM,1396")
    .replace("13:00:01.0000000", "1:00:01 PM"),
    "either order within a day": AZURE.replace("2023-11-16", "01/02/2024"),
    "month name": AZURE.replace("2023-11-16", "16-Oct-2023"),
    "month name in french": AZURE.replace("2023-11-16", "jeudi 16 novembre 2023"),
    "year first with slashes": AZURE.replace("2023-11-16", "2023/11/05"),
    "pm on a 24-hour clock": AZURE.replace("13:00:01.0000000", "13:00:01 PM"),
    "sixtieth second": AZURE.replace("12:00:00.75", "11:59:60.75"),
    "zone after gmt": AZURE.replace("13:00:01.0000000", "14:00:01 GMT+01:00"),
    "spaced thousands in cp1252": SEMICOLONS.replace("12091", "12\xa0091").encode("cp1252"),
    "zones": AZURE.replace(" ", "T").replace("T13:00:01.0000000", "T14:00:01+01:00"),
}


@pytest.mark.parametrize("form", RESAVED)
def test_a_trace_that_a_spreadsheet_saved_reads_the_same(saved, form):
    assert rows_of(read_trace(saved(RESAVED[form]), 10)) == REQUESTS


@pytest.mark.parametrize(("heading", "time_s"), [("", 1500), (" (ms)", 1.5), (" [UTC]", 1500)])
def test_a_unit_in_the_heading_of_the_times_is_honoured(saved, heading, time_s):
    path = saved(f"Timestamp{heading},Request tokens,Response tokens\n0,5,5\n1500,5,5\n")
    assert read_trace(path, 10).workload.requests[1].time_s == time_s


@pytest.mark.parametrize("days", [("01/31/2024", "02/03/2024"), ("2024-01-02", "2024-01-05")])
def test_one_row_or_iso_order_decides_where_a_column_has_its_months(saved, days):
    trace = read_trace(saved(HEADER + "".join(f"{day} 0:00:00,1,1\n" for day in days)), 10)
    assert rows_of(trace)[1][0] == 3 * 86_400


def test_a_spreadsheets_day_numbers_are_times(saved):
    trace = read_trace(saved(HEADER + "45246.5,1,1\n45246.75,1,1\n"), 10)
    assert rows_of(trace)[1][0] == 6 * 3600


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE.replace("1396", "n/a"), "line 3: ContextTokens is 'n/a', which is not a number"),
        (AZURE.replace("1396", "-4"), "line 3: ContextTokens is '-4', which is not a number of"),
        (AZURE.replace("1396", ""), "line 3: ContextTokens has no value"),
        (AZURE.replace("1396", "1,396"), "line 3: it has 4 cells, and the header has 3"),
        ("Title\n" + HEADER + "15:46.7,1,1\n", "line 3: TIMESTAMP is '15:46.7', which has lost"),
        (HEADER + "11/16/2023 18:15,1,1\n", "has lost its seconds"),
        (HEADER + "2023-13-45 18:15:00,1,1\n", "is not a date that can be read"),
        (HEADER + "Nov 2023 18:15:00,1,1\n", "is not a date that can be read"),
        (AZURE.replace("1396", "NaN"), "line 3: ContextTokens is 'NaN', which is not a number"),
        (HEADER + "1/2/24 0:00:00,1,1\n2/2/24 0:00:00,1,1\n", "the day or the month first"),
        ("Timestamp;Request tokens;Response tokens\n1;1;1\n1.250;1;1\n", "decimals or thousands"),
        ("Timestamp,Request tokens\n1,1\n", "line 2: Response tokens is missing"),
        (BURSTGPT + "1,GPT-4,10,0,10,API\n", "no request to send"),
        (mooncake((0, 1, 1), (0, 1.234, 1)), "line 2: input_length is '1.234'"),
        (mooncake((0, 1, 1, ["x"])), "line 1: hash_ids is not a list of whole numbers"),
        (mooncake((0, 1, 1)) + '{"timestamp": 1', "line 2: this is not one whole JSON object"),
        (json.dumps([{"timestamp": 0, "input_length": 1}]), "line 1, item 1: output_length is"),
        (f"[\n{mooncake((0, 1, 1))},\n7]", "line 4, item 2: this is not a JSON object"),
        (f'[\n{mooncake((0, 1, 1))},{{\n"a": }}]', "line 4, item 2: this is not whole JSON"),
        (f'[\n{mooncake((0, 1, 1))},{{"a": 1,\n', "item 2: this is not whole JSON"),
        ("a,b\n1,2\n", "no rows under the columns of a known trace (Azure: TIMESTAMP,"),
        (gzip.compress(b"", mtime=0), "Unpack it with gunzip"),
    ],
)
def test_a_trace_that_cannot_be_read_names_the_line_and_the_cause(saved, content, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read_trace(saved(content), 10)


def test_failed_and_unordered_rows_are_reported_and_later_rows_are_not_read(saved):
    rows = "9,x,10,1,0,x\n10,x,20,0,0,x\n7,x,30,3,0,x\nbroken\n"
    trace = read_trace(saved(BURSTGPT + rows), 2)
    assert rows_of(trace) == [(0, 30, 3), (2, 10, 1)] and trace.has_more
    assert "length of 0" in trace.notes[0] and "sorted" in trace.notes[1]


@given(st.floats(0.02, 2), st.integers(0, 3), st.integers(400, 512))
def test_scaling_keeps_the_share_of_a_prompt_that_is_a_known_prefix(saved, scale, num_shared, tail):
    length, own = 3 * 512 + tail, [0, 1, 2, 3]
    other = own[:num_shared] + [10, 11, 12, 13][num_shared:]
    path = saved(mooncake((0, length, 100, own), (5, length, 1, other)))
    first, second = read_trace(path, 10, scale).workload.requests
    prompts = [spec.prompt.render(0, as_text=False) for spec in (first, second)]
    assert (len(prompts[0]), first.max_tokens) == (round(length * scale), round(100 * scale))
    assert second.max_tokens >= 1
    cut = round(num_shared * 512 * scale)
    assert prompts[0][:cut] == prompts[1][:cut]
    assert prompts[0][cut : cut + 3] != prompts[1][cut : cut + 3]


def test_prompts_come_from_json_lines_and_repeat_under_new_tags(saved):
    messages = [{"role": "user", "content": "Hi"}]
    path = saved(
        lines({"prompt": "é\u2028", "max_tokens": 3}, {"prompt": [5]}, {"messages": messages})
    )
    requests = read_prompts(path, 10, 7).workload.requests
    expected = [("é\u2028", 3), ([5], 7), (messages, 7)]
    assert [(spec.prompt.content, spec.max_tokens) for spec in requests] == expected
    assert [
        spec.prompt.lap for spec in read_prompts(path, 5, 7, repeat=True).workload.requests
    ] == [
        0,
        0,
        0,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines({"prompt": "a"}, {"text": "b"}), "line 2: it has neither a prompt nor messages"),
        (lines({"prompt": ""}), "not empty"),
        (lines({"prompt": [1, "a"]}), "a list of token ids"),
        (lines({"messages": ["Hi"]}), "each with a role"),
        (lines({"prompt": "a", "max_tokens": 0}), "max_tokens must be at least 1"),
        ('{"prompt": "é"}'.encode("cp1252"), "line 1: the text is not UTF-8"),
        ("Just some text\n", "has no prompts"),
    ],
)
def test_a_bad_prompt_is_named_by_its_line(saved, content, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read_prompts(saved(content), 10, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "prompt", ["é", "¥", "ƷcDŨa", *("a" * n + "😊" * 20_000 for n in range(4))], ids=len
)
def test_a_prompt_in_unicode_is_read_whatever_its_length(saved, encoding, prompt):
    path = saved(f'{{"prompt": "a"}}\n{{"prompt": "{prompt}"}}\n'.encode(encoding))
    assert read_prompts(path, 10, 7).workload.requests[1].prompt.content == prompt


@pytest.mark.parametrize("prompt", ["<meta charset=iso-8859-1> café", "# coding: cp1252 é"])
def test_a_charset_that_a_prompt_names_is_not_the_files(saved, prompt):
    path = saved(f'{{"prompt": "{prompt}"}}\n')
    assert read_prompts(path, 10, 7).workload.requests[0].prompt.content == prompt


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"], ids=["plain", "marked"])
@pytest.mark.parametrize("stray", [b"\xe9", b"\x81"], ids=["cp1252", "latin-1"])
def test_a_stray_byte_outside_the_prompts_changes_none_of_them(saved, mark, stray):
    data = mark + '{"prompt": "é”"}\n# ?\n{"prompt": "\\u00e9", "note": "?"}\n'.encode()
    requests = read_prompts(saved(data.replace(b"?", stray)), 10, 7).workload.requests
    assert [spec.prompt.content for spec in requests] == ["é”", "é"]


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_an_array_is_read_as_lines_are_and_only_as_far_as_it_is_used(saved, indent):
    rows = [(1000 * n, 1 + n, 2, list(range(n % 3 * 700))) for n in range(9)]
    text = json.dumps(list(map(json.loads, mooncake(*rows).splitlines())), indent=indent)
    assert rows_of(read_trace(saved(text), 10)) == [(n, 1 + n, 2) for n in range(9)]
    cut = read_trace(saved(text[:-9]), 8)
    assert (len(cut.workload), cut.has_more) == (8, True)


@pytest.mark.parametrize(
    ("heading", "named", "times"),
    [
        ("at", "at", ["5", "7.25"]),
        ("at_ms", "at_ms", ["5000", "7250"]),
        ("At (ms)", "at", ["5000", "7250"]),
        ("at", "at (ms)", ["5000", "7250"]),
        ("at", "at (days)", ["45366.5", "45366.50002604167"]),
        ("at", "at", ["1700000000000", "1700000002250"]),
        ("at", "at", ["2024-03-01T10:00:00Z", "2024-03-01T10:00:02.25Z"]),
    ],
)
def test_any_table_is_a_trace_once_its_columns_are_named(saved, heading, named, times):
    path = saved(f"id;{heading};In;Out\n1;{times[0]};30;4\n2;{times[1]};50;6\nTotal;;80;10\n")
    trace = read_trace(path, 10, columns=f"time={named}, input=in,output=out")
    assert rows_of(trace) == [(0, 30, 4), (2.25, 50, 6)]
    assert len(trace.notes) == 1 + (times[0] == "5")  # only there is the unit a guess


def test_columns_reach_into_objects_and_need_no_time(saved):
    path = saved(lines(*({"usage": {"prompt_tokens": n, "completion_tokens": 2}} for n in (3, 4))))
    trace = read_trace(path, 10, columns="input=usage.prompt_tokens,output=usage.completion_tokens")
    assert rows_of(trace) == [(0, 3, 2), (1, 4, 2)]
    assert "Poisson" in trace.notes[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("input=a", "--columns lacks output"),
        ("a,b", "--columns cannot use 'a'. Here it takes input=COLUMN,output=COLUMN"),
        ("prompt=a", "--columns cannot use 'prompt=a'"),
        ("input=a,input=b", "gives input twice"),
        ("input=a,output=c", "no rows under the columns a, c. It starts with 'a,b,t'."),
        ("input=a,output=b,time=c", "line 2: c is missing"),
        ("input=a,output=b,time=t", "t could be seconds, or a spreadsheet's dates"),
    ],
)
def test_wrong_columns_are_named(saved, columns, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read_trace(saved("a,b,t\n1,2,45366.5\n"), 10, columns=columns)


def prompts_of(file):
    return [(spec.prompt.content, spec.max_tokens) for spec in file.workload.requests]


def said(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


def test_any_table_gives_prompts_and_lengths(saved):
    path = saved('Question,Answer,n\n"Why,\nthen?",Because it is.,9\n,None,1\n')
    assert prompts_of(read_prompts(path, 9, 7, columns="prompt=question")) == [("Why,\nthen?", 7)]
    for more, length in (("output=n", 9), ("reply=answer", 4)):
        file = read_prompts(path, 9, 7, columns=f"prompt=question,{more}")
        assert prompts_of(file) == [("Why,\nthen?", length)]
        assert file.notes[0] == "Left out rows with an empty prompt: 1."


def test_a_cell_holds_a_long_prompt(saved):
    path = saved(f"question\n{'a' * 200_000}\n")
    assert prompts_of(read_prompts(path, 9, 7, columns="prompt=question")) == [("a" * 200_000, 7)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("prompt=text", "no rows under the columns text. It starts with 'q;a;n'."),
        ("prompt=q,reply=a,output=n", "both output and reply"),
    ],
)
def test_wrong_columns_of_prompts_are_named(saved, columns, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read_prompts(saved("q;a;n\nWhy?;So;2\n"), 9, 7, columns=columns)


def test_sharegpt_gives_each_first_question_and_the_length_of_its_answer(saved):
    talks = [
        [("human", "Hi"), ("gpt", "x" * 40), ("human", "More"), ("gpt", "No")],
        [("gpt", "as I said"), ("system", "Be brief"), ("user", "Why?"), ("bing", "é" * 3)],
        [("human", "Anyone?")],
        [],
    ]
    rows = [{"conversations": [{"from": a, "value": b} for a, b in talk]} for talk in talks]
    path = saved(json.dumps(rows, indent=2))
    assert prompts_of(file := read_prompts(path, 9, 7)) == [("Hi", 10), ("Be brief\n\nWhy?", 2)]
    assert file.notes[0] == "Left out rows with no question that is answered: 2."
    chats = [(said(("user", "Hi")), 7), (said(("system", "Be brief"), ("user", "Why?")), 7)]
    assert prompts_of(read_prompts(path, 9, 7, as_chat=True, is_length_given=True)) == chats


def test_an_openai_batch_gives_the_requests_that_generate_text(saved):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    bodies = [
        ("chat/completions", {"messages": said(("user", parts)), "max_completion_tokens": 3}),
        ("completions", {"prompt": "Hi", "n": 2}),
        ("responses", {"instructions": "Be brief", "input": "Why?", "max_output_tokens": 5}),
        ("embeddings", {"input": "Hi"}),
        ("chat/completions", {"messages": said(("user", image))}),
    ]
    path = saved(lines(*({"custom_id": "a", "url": f"/v1/{u}", "body": b} for u, b in bodies)))
    brief = said(("system", "Be brief"), ("user", "Why?"))
    file = read_prompts(path, 9, 7)
    assert prompts_of(file) == [(said(("user", "a\nb")), 3), ("Hi", 7), (brief, 5)]
    words = ("/v1/embeddings", "images", "n fields are left out", "its max_tokens allows")
    assert all(word in note for word, note in zip(words, file.notes, strict=True))
