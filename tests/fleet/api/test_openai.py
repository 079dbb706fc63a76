"""OpenAI's own client against the default fleet."""

from importlib.metadata import version

import openai
import psutil
import pytest
from fleets import TRANSPORT, in_whole_blocks, run_command

from splitserve.core.config.settings import DEFAULT_MODEL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "one, two, three, four,"
each_mode = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def complete(fleet, prompt, stream, max_tokens=12, stop=None, **extra):
    """The text, token ids, finish reason, stop reason and usage, however they were sent."""
    options = {"stream_options": {"include_usage": True}} if stream else {}
    reply = fleet.openai.completions.create(
        model=DEFAULT_MODEL,
        prompt=prompt,
        temperature=0,
        max_tokens=max_tokens,
        stop=stop,
        stream=stream,
        extra_body={"return_token_ids": True} | extra,
        **options,
    )
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert all(choice.finish_reason is None for choice in choices[:-1])
    token_ids = [token_id for choice in choices for token_id in choice.token_ids]
    assert chunks[-1].usage.completion_tokens == len(token_ids)
    text = "".join(choice.text for choice in choices)
    return text, token_ids, choices[-1].finish_reason, choices[-1].stop_reason


def chat(fleet, messages=QUESTION, **options):
    options = {"model": DEFAULT_MODEL, "temperature": 0, "max_tokens": 12} | options
    return fleet.openai.chat.completions.create(messages=messages, **options)


def test_a_chat_is_prefilled_in_one_process_and_decoded_in_another(real_fleet, real_tokenizer):
    reply = chat(real_fleet, max_tokens=None, extra_body={"return_perf_metrics": True})
    (choice,), metrics = reply.choices, reply.perf_metrics
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    prompt = real_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.total_tokens == len(prompt) + reply.usage.completion_tokens
    assert metrics["transport"] == TRANSPORT
    assert metrics["context_server"] != metrics["generation_server"]
    assert metrics["kv_cache_size"] > 0
    for order in (
        ["arrival_time", "first_scheduled_time", "first_token_time", "last_token_time"],
        [
            "first_scheduled_time",
            "kv_cache_transfer_start",
            "kv_cache_transfer_end",
            "last_token_time",
        ],
    ):
        assert [metrics[name] for name in order] == sorted(metrics[name] for name in order)
    num_cached = chat(real_fleet).usage.prompt_tokens_details.cached_tokens
    assert num_cached == in_whole_blocks(len(prompt) - 1)


def test_a_streamed_chat_has_one_usage_chunk_last_with_no_choices(real_fleet):
    whole = chat(real_fleet)
    options = {
        "stream_options": {"include_usage": True},
        "extra_body": {"return_perf_metrics": True},
    }
    *chunks, last = chat(real_fleet, stream=True, **options)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].finish_reason for c in chunks if c.choices[0].finish_reason] == [
        whole.choices[0].finish_reason
    ]
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.perf_metrics["transport"] == TRANSPORT
    assert all(chunk.choices and chunk.usage is None for chunk in chat(real_fleet, stream=True))


@each_mode
def test_the_first_token_is_a_stop_token_or_completes_a_stop_string(
    real_fleet, real_tokenizer, stream
):
    (first,) = complete(real_fleet, COUNTING, False, max_tokens=1)[1]
    word = real_tokenizer.decode(first)
    assert complete(real_fleet, COUNTING, stream, stop_token_ids=[first]) == (
        "",
        [first],
        "stop",
        first,
    )
    assert complete(real_fleet, COUNTING, stream, end_id=first) == ("", [first], "stop", None)
    assert complete(real_fleet, COUNTING, stream, stop=word[1:]) == (
        word[0],
        [first],
        "stop",
        word[1:],
    )
    real_fleet.wait_until_clean()


@each_mode
def test_a_character_spans_the_first_and_second_token(real_fleet, real_tokenizer, stream):
    text, token_ids, *_ = complete(real_fleet, "鸚鵡" * 8, stream, max_tokens=6)
    assert "\ufffd" in real_tokenizer.decode(token_ids[0])
    assert text == real_tokenizer.decode(token_ids) == "鸚鵡"


@each_mode
def test_a_stop_string_spans_three_tokens_and_a_near_miss_is_flushed(
    real_fleet, real_tokenizer, stream
):
    text, token_ids, *_ = complete(real_fleet, COUNTING, False)
    pieces = [real_tokenizer.decode(token_id) for token_id in token_ids]
    assert min(len(pieces[2]), len(pieces[4])) > 2
    stop = pieces[2][2:] + pieces[3] + pieces[4][:2]
    before = "".join(pieces[:2]) + pieces[2][:2]
    assert complete(real_fleet, COUNTING, stream, stop=["zzz", stop]) == (
        before,
        token_ids[:5],
        "stop",
        stop,
    )
    kept = complete(real_fleet, COUNTING, stream, stop=stop, include_stop_str_in_output=True)
    assert kept[0] == before + stop
    near_misses = [stop + "!", text[-4:] + "!"]  # the second is still held when the output ends
    assert complete(real_fleet, COUNTING, stream, stop=near_misses) == (
        text,
        token_ids,
        "length",
        None,
    )
    real_fleet.wait_until_clean()


def test_ignore_eos_goes_on_and_special_tokens_can_be_kept(real_fleet):
    length = chat(real_fleet, max_tokens=None).usage.completion_tokens + 2
    extra = {"ignore_eos": True, "skip_special_tokens": False}
    (choice,) = chat(real_fleet, max_tokens=length, extra_body=extra).choices
    assert choice.finish_reason == "length"
    assert "<|im_end|>" in choice.message.content


def test_newer_fields_and_nulls_are_taken_and_the_limit_is_kept(real_fleet):
    nulls = dict.fromkeys(
        ("max_tokens", "stop", "seed", "top_p", "n", "logprobs", "tools", "stream")
    )
    others = {"user": "ada", "store": False, "metadata": {"run": "1"}, "presence_penalty": 0}
    for _ in range(2):
        reply = chat(real_fleet, max_completion_tokens=3, **nulls, **others)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (3, "length")
    assert real_fleet.log.count("Ignoring the request field 'metadata'") == 1


def test_other_forms_of_messages_read_as_the_plain_ones(real_fleet):
    def prompt_and_answer(messages, **extra):
        reply = chat(
            real_fleet, messages, max_tokens=3, extra_body={"return_token_ids": True} | extra
        )
        return reply.prompt_token_ids, reply.choices[0].token_ids

    def turns(*pairs):
        return [{"role": role, "content": content} for role, content in pairs]

    parts = [{"type": "text", "text": "Name a"}, {"type": "text", "text": "colour."}]
    plain = turns(
        ("system", "Be brief."), ("user", "Hi"), ("assistant", ""), ("user", "Name a\ncolour.")
    )
    other = turns(("developer", "Be brief."), ("user", "Hi"), ("assistant", None), ("user", parts))
    assert prompt_and_answer(other) == prompt_and_answer(plain)

    prompt, token_ids = prompt_and_answer(QUESTION)
    begun = [*QUESTION, {"role": "assistant", "content": "The"}]
    continued, _ = prompt_and_answer(begun, continue_final_message=True)
    assert continued == prompt + token_ids[:1]


def test_sampling_is_the_default_and_a_seed_repeats_it(real_fleet):
    def story(**options):
        create = real_fleet.openai.completions.create
        reply = create(model=DEFAULT_MODEL, prompt="A", extra_body={"ignore_eos": True}, **options)
        assert reply.usage.completion_tokens == 16
        return reply.choices[0].text

    assert story(seed=-5) == story(seed=-5) != story(seed=6)
    assert story() != story()


def test_the_phases_can_be_driven_by_hand_over_http(real_fleet):
    body = {
        "messages": QUESTION,
        "max_tokens": 8,
        "temperature": 1.5,
        "ignore_eos": True,
        "seed": 3,
    }
    first = real_fleet.complete(**body, disaggregated_params={"request_type": "context_only"})
    params = first["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
    assert real_fleet.workers("context")[0]["blocks"]["leased"] == 2
    assert len(first["prompt_token_ids"]) == first["usage"]["prompt_tokens"]

    unseeded = body | {"seed": None, "return_perf_metrics": True}  # the params carry the seed
    rest = real_fleet.complete(**unseeded, disaggregated_params=params)
    assert rest["perf_metrics"]["transport"] == TRANSPORT
    assert rest["choices"] == real_fleet.complete(**body)["choices"]
    assert rest["choices"][0]["token_ids"][:1] == params["first_gen_tokens"]
    real_fleet.wait_until_clean()


def test_models_health_and_version(real_fleet):
    (model,) = real_fleet.openai.models.list()
    assert (model.id, model.max_model_len) == (DEFAULT_MODEL, 8192)
    assert real_fleet.openai.models.retrieve(DEFAULT_MODEL).id == DEFAULT_MODEL
    with pytest.raises(openai.NotFoundError, match=DEFAULT_MODEL):
        chat(real_fleet, model="gpt-4o")
    assert real_fleet.http("/health")[0] == 200
    assert real_fleet.http("/version")[1] == {"version": version("splitserve")}


@pytest.mark.platform("linux")  # which lists a process's mapped files
def test_the_router_never_loads_torch(real_fleet):
    process = psutil.Process(real_fleet.process.pid)
    chat(real_fleet)
    assert any("tokenizers" in region.path for region in process.memory_maps())
    assert not any("libtorch" in region.path for region in process.memory_maps())


def test_the_chat_command_keeps_the_conversation(real_fleet):
    lines = "My name is Ada.\nWhat is my name?\n/clear\nWhat is my name?\n"
    flags = ["--url", f"{real_fleet.url}/v1", "--temperature", 0, "--max-tokens", 5]
    run = run_command("chat", *flags, stdin=lines)

    def reply(*texts):
        roles = ("user", "assistant", "user")
        messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
        return chat(real_fleet, messages, max_tokens=5).choices[0].message.content

    first = reply("My name is Ada.")
    replies = [
        first,
        reply("My name is Ada.", first, "What is my name?"),
        reply("What is my name?"),
    ]
    assert replies[1] != replies[2]
    assert (run.returncode, run.stdout) == (0, "".join(f"{text}\n" for text in replies))
