"""A valid `Request` into an `EngineRequest`."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from splitserve.v1.inference_pb2 import ModelInfo, Request, Result, SamplingConfig

from ...core.adapters.embeddings import Embeddings
from ...core.protocol import requests
from ...core.tenancy.tenants import salt_of, tenant_of
from ...core.utils.messages import fields_of
from ...core.utils.stop_words import StopWords
from ...core.utils.tensors import from_tensor
from ...engine.sampling.logits_processors.acceptance_threshold import AcceptanceThreshold
from ...engine.sampling.logits_processors.bans import (
    BadWords,
    MinTokens,
    NoRepeatNgrams,
    Suppressed,
)
from ...engine.sampling.logits_processors.penalties import Bias, Penalties, TopPDecay
from ...engine.sampling.logits_processors.plugins import Plugin, Processor
from ...engine.types.logits_processor import LogitsProcessor
from ...engine.types.multimodal import MultimodalInput
from ...engine.types.request import (
    AdapterInput,
    BeamParams,
    EngineRequest,
    PromptOutputOptions,
    Resumed,
)
from ...engine.types.retention import (
    DEFAULT_PRIORITY,
    NO_RETENTION,
    Priority,
    Retention,
    RetentionRange,
)
from ...engine.types.sampler_output import OutputOptions
from ...engine.types.scheduler_output import SamplingParams

_LOWEST_TOP_P = 1e-6


def make_engine_request(
    request: Request,
    request_id: int,
    model: ModelInfo,
    plugins: Mapping[str, Processor],
    on_prompt_part: Callable[[Result], object] | None = None,
) -> EngineRequest:
    """All but its phase, and its grammar and its adapter's weights, which may take time."""
    config, prompt, beams = request.sampling_config, request.input_token_ids[:], _beams(request)
    end_ids = [request.end_id] if request.HasField("end_id") else model.eos_token_ids
    end_ids = frozenset(() if request.ignore_eos else end_ids)
    stop_words = [word.token_ids for word in request.stop_words]
    sampling = SamplingParams() if beams else _sampling(config)
    embeddings = Embeddings.of(request, model.vocab_size)
    return EngineRequest(
        prompt=prompt,
        max_tokens=request.max_tokens,
        sampling=sampling,
        num_sequences=1 if beams else requests.num_returned(request),
        beams=beams,
        logits_processors=(
            *_penalties(request, prompt, sampling, model.vocab_size),
            *_bans(request, prompt, end_ids, model),
            *_overrides(request, len(prompt), sampling, plugins),
        ),
        end_ids=end_ids,
        stop_words=StopWords(stop_words) if stop_words else None,
        min_tokens=config.min_tokens,
        request_id=request_id,
        client_id=request.client_id if request.HasField("client_id") else None,
        tenant=tenant_of(request),
        priority=request.priority,
        cache_salt=salt_of(request),
        retention=_retention(request),
        position_ids=request.position_ids[:],
        adapter=AdapterInput(
            requests.adapter_of(request), None, embeddings, embeddings is not None
        ),
        media=MultimodalInput(request, model.media) if requests.has_media(request) else None,
        draft_token_ids=request.external_draft_tokens_config.tokens[:],
        resumed={
            index: Resumed(sequence.output_token_ids[:])
            for index, sequence in enumerate(request.resume)
            if sequence.output_token_ids and not sequence.has_ended
        },
        wants_log_probs=requests.wants_log_probs(request.output_config),
        token_outputs=_token_outputs(request),
        prompt_outputs=_prompt_outputs(request, on_prompt_part),
    )


def _beams(request: Request) -> BeamParams | None:
    config = request.sampling_config
    if not (widths := requests.beam_widths(config)):
        return None
    rules = config.beam_search_diversity_rate, _get(config, "length_penalty", 1.0)
    return BeamParams(widths, requests.num_returned(request), *rules, config.early_stopping)


def _get(config: SamplingConfig, name: str, default: float) -> float:
    return getattr(config, name) if config.HasField(name) else default  # pyright: ignore[reportArgumentType]


def _sampling(config: SamplingConfig) -> SamplingParams:
    is_random = any(map(config.HasField, ("top_k", "top_p", "min_p")))
    top_p = _get(config, "top_p", 1.0)  # 0 leaves only the likeliest token
    return SamplingParams(
        temperature=_get(config, "temperature", float(is_random)) if top_p else 0.0,
        top_k=config.top_k,
        top_p=top_p or 1.0,
        seed=config.seed,
        min_p=config.min_p,
    )


def _retention(request: Request) -> Retention:
    if not request.HasField("kv_cache_retention_config"):
        return NO_RETENTION
    config, prompt_len, spans = request.kv_cache_retention_config, len(request.input_token_ids), []
    for each in config.token_range_retention_configs:
        fields = fields_of(each)
        end = min(fields.get("token_end", prompt_len), prompt_len)
        if each.token_start < end:
            priority = _priority(fields.get("priority"), fields.get("duration_ms"))
            spans.append(RetentionRange(each.token_start, end, priority))
    if (value := fields_of(config).get("decode_retention_priority")) is not None:
        priority = _priority(value, fields_of(config).get("decode_duration_ms"))
        spans.append(RetentionRange(prompt_len, math.inf, priority))
    return Retention(spans)


def _priority(value: int | None, duration_ms: int | None) -> Priority:
    if value is None or value == DEFAULT_PRIORITY.value:
        return DEFAULT_PRIORITY
    return Priority(value, math.inf if duration_ms is None else duration_ms / 1000)


def _penalties(
    request: Request, prompt: list[int], sampling: SamplingParams, vocab_size: int
) -> Iterator[LogitsProcessor]:
    config = request.sampling_config
    if request.logit_bias or request.HasField("embedding_bias"):
        biases = np.zeros(vocab_size, np.float32)
        for token_id, bias in request.logit_bias.items():
            biases[token_id] = bias
        if request.HasField("embedding_bias"):
            biases += from_tensor(request.embedding_bias)
        yield Bias(biases)
    repetition = _get(config, "repetition_penalty", 1.0)
    if repetition != 1 or config.presence_penalty or config.frequency_penalty:
        seen = [i for i in prompt[config.prompt_ignore_length :] if i < vocab_size]  # not virtual
        counts = config.HasField("prompt_ignore_length")
        yield Penalties(repetition, config.presence_penalty, config.frequency_penalty, seen, counts)
    if (decay := _get(config, "top_p_decay", 1.0)) != 1:
        top_p, reset_ids = sampling.top_p, frozenset(config.top_p_reset_ids)
        floor = min(top_p, config.top_p_min or _LOWEST_TOP_P)
        yield TopPDecay(top_p, decay, floor, reset_ids, top_p)


def _bans(
    request: Request, prompt: list[int], end_ids: frozenset[int], model: ModelInfo
) -> Iterator[LogitsProcessor]:
    if min_tokens := request.sampling_config.min_tokens:
        single = {word.token_ids[0] for word in request.stop_words if len(word.token_ids) == 1}
        yield MinTokens(len(prompt) + min_tokens, end_ids | single)
    if request.bad_words:
        yield BadWords(tuple(word.token_ids) for word in request.bad_words)
    if size := request.sampling_config.no_repeat_ngram_size:
        yield NoRepeatNgrams(size, prompt)
    banned = model.media.suppressed_ids, model.media.suppressed_first_ids
    if any(banned) and requests.has_media(request):
        yield Suppressed(len(prompt), *map(list, banned))


def _overrides(
    request: Request, prompt_len: int, sampling: SamplingParams, plugins: Mapping[str, Processor]
) -> Iterator[LogitsProcessor]:
    if name := request.logits_post_processor_name:
        yield Plugin(name, plugins[name], prompt_len)
    if (draft := request.external_draft_tokens_config).HasField("acceptance_threshold"):
        logits = from_tensor(draft.logits) if draft.HasField("logits") else None
        terms = draft.acceptance_threshold, sampling.temperature or 1.0
        yield AcceptanceThreshold.of(prompt_len, draft.tokens[:], logits, *terms)


def _token_outputs(request: Request) -> OutputOptions | None:
    config = request.output_config
    options = OutputOptions(
        num_top=config.top_log_probs if requests.wants_details(config) else None,
        named_ids=tuple(config.log_prob_token_ids),
        logits=config.return_generation_logits,
        hidden_state=bool(config.additional_model_outputs),
    )
    return None if options == OutputOptions() else options


def _prompt_outputs(
    request: Request, on_part: Callable[[Result], object] | None
) -> PromptOutputOptions | None:
    config = request.output_config
    if not requests.reads_prompt(config) or requests.has_begun(request):
        return None
    scoring = OutputOptions(config.prompt_top_log_probs, tuple(config.log_prob_token_ids))
    return PromptOutputOptions(
        log_probs=scoring if config.HasField("prompt_top_log_probs") else None,
        first_scored=config.prompt_log_probs_start or 1,
        logits=config.return_context_logits,
        hidden_states=requests.wants_context_hidden_states(config),
        pooling=config.pooling if config.HasField("pooling") else None,
        on_part=on_part,
    )
