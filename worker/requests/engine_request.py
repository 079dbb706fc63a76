"""Converts a validated `Request` into an `EngineRequest`."""

import math
from collections.abc import Mapping
from dataclasses import replace

from splitserve.v1.inference_pb2 import ModelInfo, Request, SamplingConfig

from ...core.adapters.embeddings import Embeddings
from ...core.protocol import requests
from ...core.tenancy.tenants import salt_of, tenant_of
from ...core.utils.messages import fields_of
from ...core.utils.stop_words import StopWords
from ...engine.sampling.logits_processors.built_in import built_in_processors
from ...engine.sampling.logits_processors.plugins import Plugin, Processor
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


def make_engine_request(
    request: Request, request_id: int, model: ModelInfo, plugins: Mapping[str, Processor]
) -> EngineRequest:
    """Its KV connector, its grammar and its adapter's weights are added later."""
    config, prompt, beams = request.sampling_config, request.input_token_ids[:], _beams(request)
    end_ids = [request.end_id] if request.HasField("end_id") else model.eos_token_ids
    stop_words = [word.token_ids for word in request.stop_words]
    embeddings = Embeddings.of(request, model.vocab_size)
    parsed = EngineRequest(
        prompt=prompt,
        max_tokens=request.max_tokens,
        sampling=SamplingParams() if beams else _sampling(config),
        num_sequences=1 if beams else requests.num_returned(request),
        beams=beams,
        end_ids=frozenset(() if request.ignore_eos else end_ids),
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
        prompt_outputs=_prompt_outputs(request),
    )
    processors = built_in_processors(request, parsed, model)
    if name := request.logits_post_processor_name:
        processors.append(Plugin(name, plugins[name], len(prompt)))
    return replace(parsed, logits_processors=processors) if processors else parsed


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


def _token_outputs(request: Request) -> OutputOptions | None:
    config = request.output_config
    options = OutputOptions(
        num_top=config.top_log_probs if requests.wants_details(config) else None,
        named_ids=tuple(config.log_prob_token_ids),
        logits=config.return_generation_logits,
        hidden_state=bool(config.additional_model_outputs),
    )
    return None if options == OutputOptions() else options


def _prompt_outputs(request: Request) -> PromptOutputOptions | None:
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
    )
