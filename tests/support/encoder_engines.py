"""A model with an encoder in one engine, and inputs for it."""

import asyncio

import media
import tiny
import torch
import transformers
from engines import load, make_engine

from splitserve.client.options import make_request
from splitserve.core.config.limits import limits_of
from splitserve.core.config.server import MediaConfig
from splitserve.core.multimodal.processor import MediaProcessor
from splitserve.core.protocol.requests import fill_defaults
from splitserve.core.validation.preprocess import validate_request
from splitserve.engine.types.sequence import RequestState
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.encoders.selection import open_encoder
from splitserve.v1.worker_pb2 import WorkerInfo
from splitserve.worker.requests.engine_request import make_engine_request
from splitserve.worker.state.info import describe_model

IMAGES = media.picture(150, 60), media.picture(70, 115, seed=1)


class Served:
    def __init__(self, folder, *sets, model=None, engine=None, **options):
        checkpoint, model = find_checkpoint(str(folder)), model or load(folder, **options)
        self.engine = engine or make_engine(model, *sets)
        self.encoder = open_encoder(checkpoint, model)
        self.info = describe_model(checkpoint, model)
        self.info.media.CopyFrom(self.encoder.info)
        self.info.max_beam_width = 4
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        self.num_encoded = 0

    def request(self, prompt, max_tokens=10, **options):
        options |= {"max_tokens": max_tokens, "ignore_eos": True, "return_log_probs": True}
        request = make_request(prompt, options)
        worker = WorkerInfo(model=self.info, max_prompt_len=4096, max_decode_len=4096)
        limits = limits_of((worker, "mixed"))
        asyncio.run(MediaProcessor(MediaConfig()).prepare(request, limits, self.tokenizer.encode))
        validate_request(request, limits)
        fill_defaults(request, limits)
        made = make_engine_request(request, 0, self.info, {})

        def encode(indices):
            self.num_encoded += len(indices)
            made.media.rows |= {i: self.encoder.encode(request.media[i]) for i in indices}

        if made.media:
            made.media.ask_for = encode
        return RequestState(made)

    def run(self, *states):
        for state in states:
            self.engine.add_request(state)
        while self.engine.step() or self.engine.step():  # one may only ask for the encoder
            pass
        sequences = [state.sequences[0] for state in states]
        assert all(sequence.has_ended for sequence in sequences)
        for state in states:
            self.engine.remove_request(state)
        return [(s.token_ids[s.prompt_len :], s.log_probs) for s in sequences]


def cases_for(name, folder):
    """Each as our prompt and options, and as transformers' inputs."""
    if name == "whisper":
        for seed, start in enumerate(([1], [1, 7, 9, 30])):
            samples = media.tune(0.5 + 0.4 * seed, seed)
            inputs = media.speech_inputs(folder, samples)
            yield start, {"media": [samples]}, inputs | {"decoder_input_ids": torch.tensor([start])}
    elif name in ("t5", "flan"):
        for length, start in ((7, [0]), (290, [0, *tiny.random_prompt(30, 1)])):
            source = tiny.random_prompt(length, length)
            inputs = {
                "input_ids": torch.tensor([source]),
                "decoder_input_ids": torch.tensor([start]),
            }
            yield start, {"encoder_input_token_ids": source}, inputs
    else:
        for images in (IMAGES, IMAGES[1:], [media.picture(20, 20)], []):
            inputs = media.vision_inputs(folder, "What is it?", images)
            yield inputs["input_ids"][0].tolist(), {"media": images}, inputs
