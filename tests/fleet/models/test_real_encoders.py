"""SmolVLM, flan-T5 and Whisper through 1P1D in float32, against transformers."""

import os
import signal
import zlib

import media
import numpy as np
import openai
import pytest
import torch
import transformers
from fleets import TRANSPORT, Router

from splitserve.client import RequestError
from splitserve.core.multimodal.audio import cut_into_windows
from splitserve.models.config.checkpoint import find_checkpoint

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
T5 = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"
TASKS = (
    "translate English to German: The house is wonderful, and the garden behind it is even better.",
    "summarize: " + "The committee met on Tuesday, and agreed to open the library in March. " * 4,
    "What is the capital of France?",
)


@pytest.fixture(scope="class")
def fleet(request):
    folder = find_checkpoint(name := request.cls.MODEL).folder
    sets = "--set=dtype=float32", "--set=kv_cache_config.max_tokens=8192"
    with Router("up", name, *sets, "--set=media_config.max_audio_s=60") as fleet:
        fleet.folder = folder
        yield fleet.ready()
    media.oracle.cache_clear()


def ask(fleet, prompt, max_tokens=16, **options):
    options |= {"return_log_probs": True, "return_perf_metrics": True}
    return fleet.client.generate(prompt, max_tokens=max_tokens, **options)


def check(result, expected):
    output = result.result().outputs[0]
    media.assert_same(output.token_ids, [each.logprob for each in output.logprobs], expected)
    return output


def check_all_and_a_kill(fleet, start_each, expected):
    """The generation server encodes nothing. Then it dies with the first one's hand-off."""
    for result, theirs in zip([each() for each in start_each], expected, strict=True):
        assert check(result, theirs).perf_metrics.transport == TRANSPORT
    (decoder,) = fleet.workers("generation")
    assert not decoder["num_encoded"]
    os.kill(decoder["pid"], signal.SIGSTOP)
    next(iter(result := start_each[0]()))
    os.kill(decoder["pid"], signal.SIGKILL)
    fleet.num_killed_workers += 1
    assert check(result, expected[0]).perf_metrics.migrations == 1


class TestSmolVlm:
    MODEL = SMOLVLM

    @pytest.mark.release
    def test_two_images_beside_text_and_after_a_kill(self, fleet):
        """At low detail, since each tile takes seconds. The tiny model has many."""
        cases = [[media.picture(300, 200), media.picture(90, 140, 1)], []]
        text, size = "Describe the colours.", {"size": {"longest_edge": 512}}
        inputs = [media.vision_inputs(fleet.folder, text, images, **size) for images in cases]
        check_all_and_a_kill(
            fleet,
            [lambda i=i: ask(fleet, media.chat(text, *i, detail="low"), 10) for i in cases],
            [media.greedy(fleet.folder, each, 10) for each in inputs],
        )

    def test_the_tokens_of_a_tiled_image_are_the_processors(self, fleet):
        image = media.picture(640, 300)
        theirs = media.vision_inputs(fleet.folder, "What?", [image])["input_ids"][0].tolist()
        assert fleet.client.tokenize(media.chat("What?", image)) == theirs


class TestT5:
    MODEL = T5

    def inputs(self, fleet, text):
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(fleet.folder)
        return tokenizer, dict(tokenizer(text, return_tensors="pt"))

    def test_beams_are_those_of_transformers(self, fleet):
        for text in TASKS[:2]:
            _, inputs = self.inputs(fleet, text)
            beams = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 20}
            theirs = media.oracle(fleet.folder).generate(**inputs, **beams)
            outputs = ask(fleet, text, 20, beam_width=3).result().outputs
            rows = [[*row[1:].tolist(), 1] for row in theirs]  # padded with the end token
            assert [each.token_ids for each in outputs] == [r[: r.index(1) + 1][:20] for r in rows]
            assert outputs[0].perf_metrics.transport == TRANSPORT

    def test_the_prompt_is_the_encoders_unless_that_has_its_own_field(self, fleet):
        tokenizer, inputs = self.inputs(fleet, TASKS[0])
        source, model = inputs["input_ids"][0].tolist(), media.oracle(fleet.folder)
        reply = fleet.openai.completions.create(model=T5, prompt=TASKS[0], temperature=0)
        token_ids, _ = media.greedy(fleet.folder, inputs, 16)
        assert reply.choices[0].text == tokenizer.decode(token_ids, skip_special_tokens=True)
        assert reply.usage.prompt_tokens == len(source) + 1

        start = [0, 1122]
        expected = media.greedy(
            fleet.folder, inputs | {"decoder_input_ids": torch.tensor([start])}, 16
        )
        options = {"encoder_input_token_ids": source, "encoder_output_length": len(source)}
        check(result := ask(fleet, start, return_encoder_output=True, **options), expected)
        (encoded,) = result.encoder_output
        with torch.no_grad():
            theirs = model.encoder(**inputs).last_hidden_state[0]
        np.testing.assert_allclose(encoded.embedding, theirs, atol=1e-4)
        check(
            ask(fleet, start, multimodal_embedding=fleet.client.encode(prompt=TASKS[0])), expected
        )

    def test_what_it_cannot_do_is_refused_by_name(self, fleet):
        for options, problem in (
            ({"echo": True}, "cannot be used with an encoder-decoder"),
            ({"encoder_output_length": 99}, "encoder_output_length is 99, but"),
            ({"cross_attention_mask": [[1]]}, r"cross_attention_mask has shape \[1, 1\]"),
            ({"cross_attention_mask": [[0, 0]]}, "leaves its token nothing to see"),
            ({"encoder_input_token_ids": [32128]}, "outside the vocabulary"),
            ({"encoder_input_token_ids": [5] * 2048}, "maximum context length is 2048"),
            ({"media": [b"junk"]}, "cannot be data, because the model takes text"),
            ({"lora_config": {"task_id": 1, "config": [[1, 0, 1]], "weights": [[0.0]]}}, "LoRA"),
        ):
            with pytest.raises(RequestError, match=problem):
                ask(fleet, "Hello", **options).result()
        with pytest.raises(openai.BadRequestError, match="takes no sound"):
            fleet.openai.audio.transcriptions.create(model=T5, file=("a.wav", b"junk"))
        assert fleet.http("/health_generate")[0] == 200

    def test_a_batch_and_after_a_kill(self, fleet):
        check_all_and_a_kill(
            fleet,
            [lambda text=text: ask(fleet, text) for text in TASKS],
            [media.greedy(fleet.folder, self.inputs(fleet, text)[1], 16) for text in TASKS],
        )


class TestWhisper:
    MODEL = WHISPER

    def transcribe(self, fleet, samples, **options):
        """By Whisper's own `generate`, which detects the language and builds the prompt."""
        inputs = media.speech_inputs(fleet.folder, samples)
        token_ids = media.oracle(fleet.folder).generate(**inputs, **options)[0]
        tokenizer = transformers.AutoTokenizer.from_pretrained(fleet.folder)
        return tokenizer.decode(token_ids, skip_special_tokens=True)

    def test_openais_client_gets_a_long_recording_whole(self, fleet):
        samples, create = media.tune(36), fleet.openai.audio.transcriptions.create
        own = {"model": WHISPER, "file": ("a.wav", media.sound_file(samples))}
        windows = cut_into_windows(samples, fleet.client.model_info().media.speech)
        reply = create(**own, response_format="verbose_json")
        texts = [
            self.transcribe(fleet, windows[0]),
            self.transcribe(fleet, windows[1], language=reply.language),
        ]
        assert [segment.text for segment in reply.segments] == texts
        assert (reply.text, reply.segments[-1].end) == ("".join(texts).strip(), 36)
        assert fleet.workers("context")[0]["num_encoded"] == 2  # detecting took no run of its own
        assert [segment.seek for segment in reply.segments] == [0, len(windows[0]) // 160]
        assert create(**own, response_format="text") == f"{reply.text}\n"
        *deltas, done = create(**own, stream=True)
        assert "".join(each.delta for each in deltas) == done.text == reply.text

    @pytest.mark.parametrize("options", [{}, {"prompt": "Glocken", "beam_width": 2}])
    def test_verbose_json_has_whispers_figures_even_if_the_channels_cancel(self, fleet, options):
        samples, model = media.tune(3, 1), media.oracle(fleet.folder)
        file = media.sound_file(np.stack([samples, -samples]), layout="stereo")
        own = {"model": WHISPER, "file": ("a.wav", file), "response_format": "verbose_json"}
        create = fleet.openai.audio.transcriptions.with_raw_response.create
        body = create(**own, language="de", extra_body=options).content
        reply = openai.types.audio.TranscriptionVerbose.model_validate_json(body, strict=True)
        (segment,) = reply.segments
        assert (reply.language, segment.seek, segment.temperature) == ("german", 0, 0)

        tokenizer = transformers.AutoTokenizer.from_pretrained(fleet.folder, language="de")
        tokenizer.set_prefix_tokens(task="transcribe")
        before = tokenizer.get_prompt_ids("Glocken").tolist() if options else []
        start, config = before + tokenizer.prefix_tokens, model.generation_config
        token_ids = torch.tensor([[*start, *segment.tokens, tokenizer.eos_token_id]])[:, :448]
        with torch.no_grad():
            inputs = media.speech_inputs(fleet.folder, samples)
            (logits,) = model(**inputs, decoder_input_ids=token_ids[:, :-1]).logits
        no_speech_prob = logits[len(before)].softmax(0)[config.no_timestamps_token_id - 1]
        scores, output = logits[len(start) - 1 :], token_ids[0, len(start) :]
        scores[:, config.suppress_tokens] = scores[0, config.begin_suppress_tokens] = -torch.inf
        avg_logprob = model._retrieve_avg_logprobs(list(scores), output, 0)
        assert segment.no_speech_prob == pytest.approx(no_speech_prob.item(), abs=1e-3)
        assert segment.avg_logprob == pytest.approx(avg_logprob.item(), abs=1e-3)
        assert options or scores.argmax(1).tolist() == output.tolist()
        data = tokenizer.decode(segment.tokens).strip().encode()
        assert data == reply.text.encode()
        assert segment.compression_ratio == len(data) / len(zlib.compress(data))

    def test_a_prompt_and_a_translation(self, fleet):
        samples, audio = media.tune(3, 1), fleet.openai.audio
        own = {"model": WHISPER, "file": ("a.wav", media.sound_file(samples))}
        tokenizer = transformers.AutoTokenizer.from_pretrained(fleet.folder)
        prompt_ids = tokenizer.get_prompt_ids("Glocken", return_tensors="pt")
        expected = self.transcribe(fleet, samples, language="de", prompt_ids=prompt_ids)
        reply = audio.transcriptions.create(**own, language="German", prompt="Glocken")
        assert reply.text == expected.strip()
        expected = self.transcribe(fleet, samples, task="translate")
        body = audio.translations.with_raw_response.create(**own, response_format="verbose_json")
        reply = openai.types.audio.TranslationVerbose.model_validate_json(body.content, strict=True)
        assert (reply.text, reply.language) == (expected.strip(), "english")

    def test_bad_input_is_refused_by_name(self, fleet):
        good = media.sound_file(media.tune(1))
        for data, options, problem in (
            (b"junk", {}, "file is damaged"),
            (media.sound_file(media.tune(61)), {}, "longer than 60 s, which is media_config"),
            (bytes(33 << 20), {}, "over the limit of 32 MiB"),
            (good, {"language": "xx"}, "language is 'xx', and must be one of af, am"),
            (good, {"response_format": "srt"}, "response_format is not valid"),
            (good, {"timestamp_granularities": ["word"]}, "timestamp_granularities is not"),
            (good, {"temperature": -1}, "temperature must be"),
        ):
            with pytest.raises(openai.APIStatusError, match=problem) as refusal:
                fleet.openai.audio.transcriptions.create(model=WHISPER, file=("a", data), **options)
            assert refusal.value.status_code in (400, 413)
        assert "multipart" in fleet.http("/v1/audio/transcriptions", {})[1]["error"]["message"]
        for options, problem in (
            ({}, "media is required: the model takes sound"),
            ({"media": [media.tune(31)]}, "longer than 30 s, which is the model's window"),
            ({"encoder_input_features": np.zeros((80, 9))}, r"must be \[80, 3000\]"),
        ):
            with pytest.raises(RequestError, match=problem):
                ask(fleet, [], **options).result()
        assert fleet.http("/health_generate")[0] == 200

    def test_features_beside_a_file_and_after_a_kill(self, fleet):
        start = torch.tensor([fleet.client.model_info().media.decoder_start_ids])
        recordings = media.tune(5, 2), media.tune(8, 3)
        inputs = [media.speech_inputs(fleet.folder, each) for each in recordings]
        check_all_and_a_kill(
            fleet,
            [
                lambda: ask(fleet, [], encoder_input_features=inputs[0]["input_features"][0]),
                lambda: ask(fleet, [], media=[media.sound_file(recordings[1])]),
            ],
            [
                media.greedy(fleet.folder, each | {"decoder_input_ids": start}, 16)
                for each in inputs
            ],
        )
