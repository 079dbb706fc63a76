"""Tool calls with a tokenizer like Qwen's: its tags are tokens, and its template knows tools."""

import asyncio

import pytest
import tiny
import transformers

from splitserve.client.options import make_request
from splitserve.router.text import tools
from splitserve.router.text.chat import render_messages
from splitserve.router.text.sequence_text import SequenceText, TextRules
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_parsers.json_formats import HERMES
from splitserve.v1.inference_pb2 import END_ID, ModelInfo, Result
from splitserve.worker.requests.grammars import Grammars

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments.a }}{% endfor %}"
    "[{{ m.role }}{{ m.tool_call_id }}]{% endfor %}"
)
TOOLS = [{"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


@pytest.fixture(params=["added", "special", "spelled out"])
def folder(tmp_path, request):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny.write_tokenizer(tmp_path))
    if request.param != "spelled out":
        tokenizer.add_tokens(list(HERMES.tags), special_tokens=request.param == "special")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def tokenizer(folder):
    return Tokenizer({path.name: path.read_bytes() for path in folder.iterdir()}, None)


def test_a_template_that_knows_tools_gets_them_as_data(tokenizer):
    call = {"id": "7", "function": {"name": "add", "arguments": '{"a": 41}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "7"}]
    assert (
        render_messages(make_request(messages, {"tools": TOOLS}), tokenizer).text
        == "add;41[assistant][tool7]"
    )


def test_tools_are_spelled_out_for_a_template_with_no_system_role_and_strict_turns(tiny_model):
    template = (
        "{% for m in messages %}{% if 'tools' in m %}{{ m['tools'] }}{% endif %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.content }}]{% endfor %}"
    )
    tokenizer = Tokenizer({path.name: path.read_bytes() for path in tiny_model.iterdir()}, template)
    answers = [{"role": "tool", "content": text} for text in "12"]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A"}, *answers]
    prompt = render_messages(make_request(messages, {"tools": TOOLS}), tokenizer).text
    assert prompt.startswith("[You can call these functions:")
    responses = "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in "12")
    assert prompt.endswith(f"\n\nHi][A][{responses}]")


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_allows_only_fitting_calls_and_the_parser_finds_them(folder, tokenizer, choice):
    request = make_request([1], {"tools": [TOOLS[0] | {"strict": True}], "tool_choice": choice})
    tools.enforce_choice(request, tokenizer)
    model = ModelInfo(vocab_size=tiny.VOCAB_SIZE, eos_token_ids=[tiny.EOS])
    grammars = Grammars(folder / "tokenizer.json", model)
    matcher = asyncio.run(grammars.compile("ebnf", request.guided_decoding_params)).matcher
    token_ids = tokenizer.encode(f"{CALL}\n{CALL}<eos>", False)
    for text in ("Hi <tool<eos>", f"Hi\n{CALL}<eos>"):
        ids = tokenizer.encode(text, False)
        assert (matcher.validate_tokens(ids) == len(ids)) == (choice == "auto")
    assert matcher.validate_tokens(token_ids) == len(token_ids)
    wrong = tokenizer.encode(CALL.replace('"a"', '"b"'), False)
    assert matcher.validate_tokens(wrong) < len(wrong)

    result = Result(output_token_ids=token_ids, finish_reason=END_ID, is_sequence_final=True)
    SequenceText(TextRules(request, tokenizer), "0").complete(result)
    assert (result.text, [call.arguments for call in result.tool_calls]) == ("", ['{"a": 1}'] * 2)


def test_runs_of_one_role_are_joined_only_for_a_template_that_needs_it(tiny_model):
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    strict = "{% if messages | length > 2 %}{{ raise_exception('no') }}{% endif %}"
    roles = "system", "developer", "user", "user"
    request = make_request([{"role": r, "content": r[0]} for r in roles], {})
    plain = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    assert render_messages(request, Tokenizer(files, plain)).text == "[s][d][u][u]"
    assert render_messages(request, Tokenizer(files, strict + plain)).text == "[s\n\nd][u\n\nu]"
