"""A tiny Qwen2-VL through real processes: the hand-off, the caches and the encoder fleet."""

import contextlib
import copy
import itertools
import os
import shutil
import signal

import anthropic
import media
import numpy as np
import openai
import peft
import pytest
import torch
from fleets import TRANSPORT, Router, Worker, concurrently, wait_until

from splitserve.client import RequestError

SETS = ("max_num_tokens=24", "media_config.max_images=3")
TEXT = "Say what is in these, and then what is not in them at all."
seeds = itertools.count(10)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return media.write_qwen2_vl(tmp_path_factory.mktemp("qwen"))


def start_router(*sets, **fleets):
    flags = [f"--{role}={each.ready().address}" for role, own in fleets.items() for each in own]
    return Router("router", *flags, *(f"--set={pair}" for pair in (*SETS, *sets))).ready()


@pytest.fixture(scope="module")
def fleet(model):
    """The decoder has other blocks, and two ranks."""
    other = "kv_cache_config.tokens_per_block=16", "tensor_parallel_size=2"
    with (
        Worker("context", model, *SETS) as context,
        Worker("generation", model, *SETS, *other) as decoder,
        start_router(context=[context], generation=[decoder]) as router,
    ):
        router.context, router.decoder = context, decoder
        yield router


def new_images(count=1):
    return [media.picture(200 - 50 * index, 120, next(seeds)) for index in range(count)]


def ask(server, prompt, max_tokens=8, **options):
    options |= {"return_log_probs": True, "return_perf_metrics": True, "ignore_eos": True}
    return server.client.generate(prompt, max_tokens=max_tokens, **options)


def check(model, images, result, text=TEXT):
    output, inputs = result.result().outputs[0], media.vision_inputs(model, text, images)
    expected = media.greedy(model, inputs, len(output.token_ids), eos_token_id=None)
    media.assert_same(output.token_ids, [each.logprob for each in output.logprobs], expected)
    assert result.usage.prompt_tokens == inputs["input_ids"].shape[1]
    return output


def num_encoded(*workers):
    return [worker.load.num_encoded for worker in workers]


def test_a_batch_with_two_images_one_and_none_equals_transformers(fleet, model):
    cases = [new_images(count) for count in (2, 0, 1, 0)]
    results = [ask(fleet, media.chat(TEXT, *images)) for images in cases]
    for images, result in zip(cases, results, strict=True):
        assert check(model, images, result).perf_metrics.transport == TRANSPORT
    assert num_encoded(fleet.context, fleet.decoder) == [3, 0]
    fleet.wait_until_clean()


def test_the_same_image_is_cached_and_another_or_another_salt_never_is(fleet, model):
    (first,), (other,), before = new_images(), new_images(), fleet.context.load.num_encoded
    cold, warm, fresh, salted = (
        ask(fleet, media.chat(TEXT, image), cache_salt=salt).result()
        for image, salt in ((first, ""), (first, ""), (other, ""), (first, "a"))
    )
    assert [each.cached_tokens for each in (cold, warm, fresh, salted)] == [0, 96, 0, 0]
    assert warm.outputs[0].logprobs == cold.outputs[0].logprobs != fresh.outputs[0].logprobs
    moved = [{"role": "system", "content": "Be brief."}, *media.chat("And?", first)]
    assert not ask(fleet, moved).result().cached_tokens  # but its embedding is
    assert fleet.context.load.num_encoded == before + 3


def test_openais_client_sends_images_and_low_detail_takes_fewer_tokens(fleet, model):
    images, options = new_images(2), {"model": str(model), "max_tokens": 6, "temperature": 0}
    reply = fleet.openai.chat.completions.create(messages=media.chat(TEXT, *images), **options)
    assert (
        reply.choices[0].message.content
        == ask(fleet, media.chat(TEXT, *images), 6).result().outputs[0].text
    )
    large = media.picture(800, 800)
    counts = [
        fleet.http("/tokenize", {"messages": media.chat("", large, detail=detail)})[1]["count"]
        for detail in ("high", "low")
    ]
    assert counts[0] - counts[1] == 29**2 - 18**2


def test_the_responses_and_messages_apis_take_images_too(fleet, model):
    (image,), own = new_images(), {"model": str(model), "extra_body": {"temperature": 0}}
    expected = ask(fleet, media.chat(TEXT, image), 6).result().outputs[0].text
    url = media.data_url(media.file_of(image))
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": TEXT}]
    turns = [{"role": "user", "content": parts}]
    assert (
        fleet.openai.responses.create(input=turns, max_output_tokens=6, **own).output_text
        == expected
    )
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts[:] = {"type": "image", "source": source}, {"type": "text", "text": TEXT}
    client = anthropic.Anthropic(base_url=fleet.url, api_key="unused").messages
    reply = client.create(messages=turns, max_tokens=6, **own)
    assert reply.content[0].text == expected
    num_read = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert client.count_tokens(messages=turns, **own).input_tokens == num_read
    parts[:] = [{"type": "tool_result", "tool_use_id": "1", "content": parts[:]}]
    assert client.count_tokens(messages=turns, **own).input_tokens > num_read
    source["data"] = "AAAA"
    with pytest.raises(
        anthropic.BadRequestError, match=r"content\[0\].content\[0\] is not an image"
    ):
        client.create(messages=turns, max_tokens=6, **own)


def test_the_decoder_gets_only_hashes_and_the_delta_unless_it_must_recompute(fleet, model):
    images, before = new_images(2), fleet.decoder.load.num_encoded
    inputs = media.vision_inputs(model, TEXT, images)
    prompt = inputs["input_ids"][0].tolist()

    def context_phase():
        first = ask(fleet.context, prompt, media=images, request_type="context_only").result()
        return first, first.outputs[0].disaggregated_params

    _, params = context_phase()
    rope = (inputs[name] for name in ("input_ids", "mm_token_type_ids", "image_grid_thw"))
    _, delta = media.oracle(model).model.get_rope_index(*rope)
    assert params.mrope_config.mrope_position_deltas == delta.item() < 0
    with pytest.raises(RequestError, match="made for another prompt, salt, adapter or media"):
        ask(fleet.decoder, prompt, media=new_images(2), disaggregated_params=params).result()
    pulled = check(model, images, ask(fleet.decoder, prompt, disaggregated_params=params))
    assert (pulled.perf_metrics.transport, fleet.decoder.load.num_encoded) == (TRANSPORT, before)

    first, params = context_phase()
    first.abort()
    assert fleet.http("/admin/flush_cache", {})[1]["ok"]
    with pytest.raises(RequestError, match="Send the request again with them"):
        ask(fleet, prompt, disaggregated_params=params).result()
    again = check(model, images, ask(fleet, prompt, media=images, disaggregated_params=params))
    assert again.perf_metrics.transport == "recompute"
    assert fleet.decoder.load.num_encoded == before + 2
    fleet.wait_until_clean()


def test_an_encoder_only_request_returns_what_a_later_one_can_bring(fleet, model):
    images = new_images(2)
    encoded = fleet.client.encode(images)
    inputs = media.vision_inputs(model, TEXT, images)
    with torch.no_grad():
        tower = media.oracle(model).model.get_image_features
        theirs = tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    for ours, expected in zip(encoded, theirs, strict=True):
        np.testing.assert_allclose(ours.embedding, expected, atol=1e-4)
    assert [each.grid for each in encoded] == [(4, 7), (4, 5)]
    returned = ask(fleet, media.chat(TEXT, *images), return_encoder_output=True, beam_width=2)
    assert np.array_equal(returned.result().encoder_output[1].embedding, encoded[1].embedding)

    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": TEXT}]
    messages = [{"role": "user", "content": parts}]
    output = check(model, images, ask(fleet, messages, multimodal_embedding=encoded))
    only = {"request_type": "encoder_only"}
    reply = fleet.complete(messages=media.chat("", *images), disaggregated_params=only)
    brought = reply["choices"][0]["encoder_output"]
    reply = fleet.complete(messages=messages, multimodal_embedding=brought, max_tokens=8)
    assert reply["choices"][0]["token_ids"] == output.token_ids
    changed = [encoded[0]._replace(embedding=-encoded[0].embedding), encoded[1]]
    assert not ask(fleet, messages, multimodal_embedding=changed).result().cached_tokens


def test_a_client_can_drive_the_phases_over_http(fleet):
    body = {"messages": media.chat(TEXT, *new_images()), "max_tokens": 5}
    first = fleet.complete(**body, disaggregated_params={"request_type": "context_only"})
    params = first["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
    rest = fleet.complete(
        **body,
        disaggregated_params=params,
        prompt_token_ids=first["prompt_token_ids"],
        return_perf_metrics=True,
    )
    assert rest["choices"][0]["token_ids"] == fleet.complete(**body)["choices"][0]["token_ids"]
    assert rest["perf_metrics"]["transport"] == TRANSPORT


GOOD = media.image_part(media.data_url(media.file_of(media.picture(30, 30))))


@pytest.mark.parametrize(
    ("parts", "more", "problem"),
    [
        (
            [GOOD, media.image_part(media.data_url(b"junk"))],
            {},
            r"content\[1\].image_url is not an",
        ),
        ([media.image_part("file:///etc/hostname")], {}, "No file is read"),
        ([media.image_part(media.data_url(media.file_of(media.picture(900, 4))))], {}, "200 times"),
        ([GOOD] * 4, {}, r"has 4 inputs, and the limit is 3 \(media_config.max_images"),
        (
            [],
            {
                "messages": [
                    {"role": "system", "content": "<|image_pad|>"},
                    {"role": "user", "content": [GOOD]},
                ]
            },
            "none in its text",
        ),
        ([{"type": "input_audio", "input_audio": {}}], {}, "not 'input_audio'"),
        ([{"type": "image"}], {}, "needs multimodal_embedding"),
        ([GOOD], {"truncate_prompt_tokens": 3}, "truncate_prompt_tokens cannot be used"),
        ([GOOD], {"cross_attention_mask": [[1.0]]}, "cross_attention_mask cannot be used"),
        ([GOOD], {"encoder_input_token_ids": [1]}, "encoder_input_token_ids cannot be used"),
        ([GOOD], {"prompt_tuning_config": {"embedding_table": [[0.0] * 64]}}, "prompt_tuning"),
        (
            [{"type": "image"}],
            {
                "multimodal_embedding": [
                    {"embedding": [[0.0] * 64], "grid": {"rows": 2, "columns": 2}}
                ]
            },
            r"multimodal_embedding\[0\] has shape \[1, 64\], and must be \[4, 64\]",
        ),
    ],
)
def test_bad_input_is_refused_by_name(fleet, model, parts, more, problem):
    messages = [{"role": "user", "content": parts}]
    with pytest.raises(openai.BadRequestError, match=problem):
        fleet.openai.chat.completions.create(model=str(model), messages=messages, extra_body=more)


def test_a_model_with_no_encoder_refuses_media_and_an_encoder_server(tiny_fleet, tiny_model):
    status, reply = tiny_fleet.http(
        "/v1/chat/completions", {"messages": media.chat("", *new_images())}
    )
    assert (status, reply["error"]["param"]) == (400, "messages[0].content[0]")
    with pytest.raises(RequestError, match="media cannot be used, because the model takes only"):
        ask(tiny_fleet, "Hi", media=new_images()).result()
    with Worker("encoder", tiny_model) as worker:
        worker.wait_for_log("has no encoder, so it needs no encoder server")


def test_routing_follows_the_image(fleet, model):
    with (
        Worker("context", model, *SETS) as second,
        start_router(
            "schedule_style=generation_first",
            context=[fleet.context, second],
            generation=[fleet.decoder],
        ) as router,
    ):
        images = [new_images()[0] for _ in range(4)]

        def where(image):
            result = ask(router, media.chat(TEXT, image))
            return check(model, [image], result).perf_metrics.context_server, result.cached_tokens

        homes = [where(image)[0] for image in images]
        assert len(set(homes)) == 2
        assert [where(images[i]) for i in (1, 3, 0, 2)] == [(homes[i], 96) for i in (1, 3, 0, 2)]


@pytest.mark.release
def test_an_encoder_fleet_does_all_encoding_and_the_death_of_any_worker_loses_nothing(model):
    with Router("up", model, "--encoder=1", *(f"--set={pair}" for pair in SETS)) as fleet:
        fleet.ready()

        def counts():
            return [worker["num_encoded"] for worker in fleet.workers()]

        cases = [new_images(count) for count in (2, 1, 1)]
        results = concurrently(lambda images: ask(fleet, media.chat(TEXT, *images)).result(), cases)
        for images, result in zip(cases, results, strict=True):
            check(model, images, result)
        check(model, cases[0], ask(fleet, media.chat(TEXT, *cases[0])))
        wait_until(lambda: counts() == [0, 0, 4])
        body = {"worker": fleet.workers("encoder")[0]["id"], "role": "context"}
        assert "It is an encoder server" in str(fleet.http("/admin/set_role", body)[1])

        for role in ("encoder", "generation"):
            pid, images = fleet.workers(role)[0]["pid"], new_images(2)
            os.kill(pid, signal.SIGSTOP)
            result = ask(fleet, media.chat(TEXT, *images))
            if role == "encoder":
                wait_until(lambda: fleet.workers("context")[0]["num_running"])
            else:
                next(iter(result))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            fleet.num_killed_workers += 1
            assert check(model, images, result).perf_metrics.migrations == (role == "generation")
        fleet.wait_until_clean()


def test_a_pause_or_an_abort_while_the_media_are_awaited_frees_the_blocks(fleet, model):
    with (
        Worker("encoder", model) as encoder,
        start_router(
            "freeze_timeout_s=120",
            context=[fleet.context],
            generation=[fleet.decoder],
            encoder=[encoder],
        ) as router,
    ):
        images = new_images()
        with encoder.frozen():
            kept, aborted = (
                ask(router, media.chat(TEXT, *each)) for each in (images, new_images())
            )
            wait_until(lambda: fleet.context.load.num_running == 2)
            check(model, [], ask(router, media.chat(TEXT)))  # text does not wait behind them
            aborted.abort()
            assert aborted.result().outputs[0].finish_reason == "cancelled"
            named = {"worker": fleet.context.info.id}
            assert router.http("/admin/pause", named | {"mode": "keep"})[1]["ok"]
            assert not fleet.context.load.blocks.in_use
            assert router.http("/admin/resume", named)[1]["ok"]
        check(model, images, kept)
        router.wait_until_clean()


def test_a_lora_on_the_decoder_goes_with_images_and_one_on_the_tower_is_refused(
    fleet, model, tmp_path
):
    def load(name, pattern):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules=pattern, init_lora_weights=False)
        adapted = peft.get_peft_model(copy.deepcopy(media.oracle(model)), config)
        adapted.save_pretrained(path := tmp_path / name)
        body = {"lora_name": name, "lora_path": str(path)}
        return adapted, fleet.http("/admin/load_lora_adapter", body)[1]

    assert "on this model a LoRA may change" in str(load("tower", ".*visual.*qkv")[1])
    adapted, reply = load("text", ".*language_model.*_proj")
    assert reply["ok"]
    adapted.merge_and_unload().save_pretrained(
        merged := shutil.copytree(model, tmp_path / "merged")
    )
    chat = media.chat(TEXT, *(images := new_images()))
    plain = check(model, images, ask(fleet, chat))
    assert check(merged, images, ask(fleet, chat, adapter="text")).logprobs != plain.logprobs
