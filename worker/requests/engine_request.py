"""A valid `Request` into a `Job`."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from splitserve.v1.inference_pb2 import ModelInfo, Request, SamplingConfig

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
from ...engine.scheduler.beam_search import BeamSearch
from ...engine.types.logits_processor import LogitsProcessor
from ...engine.types.multimodal import MultimodalInput
from ...engine.types.prompt_outputs import PromptOutputs
from ...engine.types.request import Job, SamplingParams
from ...engine.types.retention import (
    DEFAULT_PRIORITY,
    NO_RETENTION,
    Priority,
    Retention,
    RetentionRange,
)
from ...engine.types.sampler_output import OutputOptions

_LOWEST_TOP_P = 1e-6


def make_job(request: Request, model: ModelInfo, processors: Mapping[str, Processor]) -> Job:
    """All but its grammar, which takes time, and its phase."""
    config = request.sampling_config
    end_ids = [request.end_id] if request.HasField("end_id") else model.eos_token_ids
    stop_words = [word.token_ids for word in request.stop_words]
    job = Job(
        prompt=request.input_token_ids[:],
        max_tokens=request.max_tokens,
        end_ids=frozenset(() if request.ignore_eos else end_ids),
        stop_words=StopWords(stop_words) if stop_words else None,
        min_tokens=config.min_tokens,
        position_ids=request.position_ids[:],
        priority=request.priority,
        client_id=request.client_id if request.HasField("client_id") else None,
        tenant=tenant_of(request),
        cache_salt=salt_of(request),
        adapter_digest=requests.adapter_of(request),
        embeddings=(embeddings := Embeddings.of(request, model.vocab_size)),
        brings_embeddings=embeddings is not None,
        media=MultimodalInput(request, model.media) if requests.has_media(request) else None,
        expected=request.external_draft_tokens_config.tokens[:],
        retention=_retention(request),
        wants_log_probs=requests.wants_log_probs(request.output_config),
        wanted=_wanted(request),
        prompt_outputs=_prompt_outputs(request),
    )
    if widths := requests.beam_widths(config):
        job.search = BeamSearch(
            widths,
            requests.num_returned(request),
            config.beam_search_diversity_rate,
            _get(config, "length_penalty", 1.0),
            config.early_stopping,
        )
    else:
        job.num_sequences = requests.num_returned(request)
        job.sampling = _sampling(config)
    for index, sequence in enumerate(request.resume):
        if sequence.has_ended:
            job.dropped_indices.add(index)
        elif sequence.output_token_ids:
            job.resumed[index] = sequence.output_token_ids[:]
    job.shapers = [*_weights(request, job, model.vocab_size), *_bans(request, job)]
    if job.media and any(banned := (model.media.suppressed_ids, model.media.suppressed_first_ids)):
        job.shapers.append(Suppressed(len(job.prompt), *map(list, banned)))
    if name := request.logits_post_processor_name:
        job.shapers.append(Plugin(name, processors[name], len(job.prompt)))
    if (draft := request.external_draft_tokens_config).HasField("acceptance_threshold"):
        logits = from_tensor(draft.logits) if draft.HasField("logits") else None
        terms = draft.acceptance_threshold, job.sampling.temperature or 1.0
        job.shapers.append(AcceptanceThreshold.of(len(job.prompt), job.expected, logits, *terms))
    return job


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


def _weights(request: Request, job: Job, vocab_size: int) -> Iterator[LogitsProcessor]:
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
        seen = [
            i for i in job.prompt[config.prompt_ignore_length :] if i < vocab_size
        ]  # or virtual
        counts = config.HasField("prompt_ignore_length")
        yield Penalties(repetition, config.presence_penalty, config.frequency_penalty, seen, counts)
    if (decay := _get(config, "top_p_decay", 1.0)) != 1:
        top_p, reset_ids = job.sampling.top_p, frozenset(config.top_p_reset_ids)
        floor = min(top_p, config.top_p_min or _LOWEST_TOP_P)
        yield TopPDecay(top_p, decay, floor, reset_ids, top_p)


def _bans(request: Request, job: Job) -> Iterator[LogitsProcessor]:
    if job.min_tokens:
        single = {word.token_ids[0] for word in request.stop_words if len(word.token_ids) == 1}
        yield MinTokens(len(job.prompt) + job.min_tokens, job.end_ids | single)
    if request.bad_words:
        yield BadWords(tuple(word.token_ids) for word in request.bad_words)
    if size := request.sampling_config.no_repeat_ngram_size:
        yield NoRepeatNgrams(size, job.prompt)


def _wanted(request: Request) -> OutputOptions | None:
    config = request.output_config
    wanted = OutputOptions(
        num_top=config.top_log_probs if requests.wants_details(config) else None,
        named_ids=tuple(config.log_prob_token_ids),
        logits=config.return_generation_logits,
        hidden_state=bool(config.additional_model_outputs),
    )
    return None if wanted == OutputOptions() else wanted


def _prompt_outputs(request: Request) -> PromptOutputs | None:
    config = request.output_config
    if not requests.reads_prompt(config) or requests.has_begun(request):
        return None
    scoring = OutputOptions(config.prompt_top_log_probs, tuple(config.log_prob_token_ids))
    return PromptOutputs(
        length=len(request.input_token_ids),
        scoring=scoring if config.HasField("prompt_top_log_probs") else None,
        first_scored=config.prompt_log_probs_start or 1,
        logits=config.return_context_logits,
        hidden_states=requests.wants_context_hidden_states(config),
        pooling=config.pooling if config.HasField("pooling") else None,
    )
