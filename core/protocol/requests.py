"""Helpers that interpret a `Request`, for routers and workers alike."""

import itertools
import secrets
from copy import deepcopy

from google.protobuf.message import DecodeError

from splitserve.v1.inference_pb2 import (
    REQUEST_TYPE_CONTEXT_ONLY,
    REQUEST_TYPE_ENCODER_ONLY,
    REQUEST_TYPE_GENERATION_ONLY,
    ContextPhaseParams,
    OutputConfig,
    Request,
    SamplingConfig,
)
from splitserve.v1.kv_transfer_pb2 import AgentState, CommState, DataTransceiverState
from splitserve.v1.tensor_pb2 import Tensor
from splitserve.v1.worker_pb2 import WorkerInfo

from ..config.limits import Limits
from ..config.settings import Role
from ..tenancy.tenants import salt_of
from ..utils.errors import invalid
from ..utils.hashing import hash_prompt, with_content
from ..utils.network import split_address
from .media_spans import spans_of

PARAMS = "context_phase_params"
HIDDEN_STATES = "hidden_states"

_MAX_MS = 2**32 - 1
_ROUTER_NUMBERS = range(20, 40)  # inference.proto sets these aside in `Request` and `OutputConfig`
_ROUTER_FIELDS, _ROUTER_OUTPUT_FIELDS = (
    tuple(field.name for field in kind.DESCRIPTOR.fields if field.number in _ROUTER_NUMBERS)
    for kind in (Request, OutputConfig)
)


def new_request_id() -> int:
    """Leaves room below 2^53 for the ids of a list's later prompts."""
    return secrets.randbits(51) | 1 << 52


def is_context_only(request: Request) -> bool:
    return request.request_type == REQUEST_TYPE_CONTEXT_ONLY


def is_generation_only(request: Request) -> bool:
    return request.request_type == REQUEST_TYPE_GENERATION_ONLY


def is_encoder_only(request: Request) -> bool:
    return request.request_type == REQUEST_TYPE_ENCODER_ONLY


def has_media(request: Request) -> bool:
    """For a prepared request. The `media` themselves may still be on the router."""
    return request.HasField("multimodal_input")


def is_generation_first(request: Request) -> bool:
    """Whether it is one of two phases that were dispatched at the same time."""
    return request.context_phase_params.HasField("disagg_id")


def phases_of(request: Request) -> Role:
    if is_context_only(request):
        return "context"
    if is_encoder_only(request):
        return "encoder"
    return "generation" if is_generation_only(request) else "mixed"


def beam_widths(config: SamplingConfig) -> list[int]:
    """The beam width at each output token, with the last repeating. Empty without beam search."""
    widths = config.beam_width_array[:] or [config.beam_width]
    return widths if max(widths) > 1 else []


def num_returned(request: Request) -> int:
    """How many sequences the caller gets. A beam search that finds fewer returns fewer."""
    config = request.sampling_config
    return config.num_return_sequences or (beam_widths(config) or [1])[-1]


def num_running(request: Request) -> int:
    """The most sequences that run at once."""
    return max(beam_widths(request.sampling_config) or [request.best_of or num_returned(request)])


def grammar_kind(request: Request) -> str | None:
    """The field of `guided_decoding_params` that is in use, if any."""
    params = request.guided_decoding_params
    kind = params.WhichOneof("guide")
    return None if kind == "json_object" and not params.json_object else kind


def wants_details(config: OutputConfig) -> bool:
    return config.HasField("top_log_probs") or bool(config.log_prob_token_ids)


def wants_log_probs(config: OutputConfig) -> bool:
    return config.return_log_probs or wants_details(config)


def wants_context_hidden_states(config: OutputConfig) -> bool:
    return any(output.gather_context for output in config.additional_model_outputs)


def reads_prompt(config: OutputConfig) -> bool:
    """Whether it asks for outputs at the prompt's positions, such as prompt log-probs."""
    return (
        config.HasField("prompt_top_log_probs")
        or config.HasField("pooling")
        or config.return_context_logits
        or wants_context_hidden_states(config)
    )


def has_begun(request: Request) -> bool:
    """Whether an earlier run produced its first tokens, and with them its prompt outputs."""
    return is_generation_only(request) or any(s.output_token_ids for s in request.resume)


def drop_padding(request: Request, limits: Limits) -> None:
    """Remove leading pad tokens, unless they are EOS tokens, which a prompt may start with."""
    if request.HasField("pad_id") and request.pad_id not in limits.eos_token_ids:
        padding = itertools.takewhile(request.pad_id.__eq__, request.input_token_ids)
        length = len(list(padding))
        del request.input_token_ids[:length], request.position_ids[:length]


def fill_defaults(request: Request, limits: Limits) -> None:
    """Set a valid request's `max_tokens` and seed, so that every worker runs it the same way."""
    request.max_tokens = max_tokens_of(request, limits)
    if not request.sampling_config.HasField("seed"):
        if is_generation_first(request):  # all that the two phases have in common
            request.sampling_config.seed = request.context_phase_params.disagg_id
        elif is_generation_only(request):
            request.sampling_config.seed = transceiver_state(request.context_phase_params).seed
        else:
            request.sampling_config.seed = secrets.randbits(64)


def limit_time(request: Request, time_s: float) -> None:
    """Lower its `allotted_time_ms` to `time_s`."""
    time_ms = min(max(1, int(1000 * time_s)), _MAX_MS)
    if not request.HasField("allotted_time_ms") or time_ms < request.allotted_time_ms:
        request.allotted_time_ms = time_ms


def max_tokens_of(request: Request, limits: Limits) -> int:
    has_own = request.HasField("max_tokens")
    return request.max_tokens if has_own else room_for_output(request, limits)


def room_for_output(request: Request, limits: Limits) -> int:
    next_position = request.position_ids[-1] + 1 if request.position_ids else 0
    return limits.max_seq_len - max(len(request.input_token_ids), next_position)


def for_worker(request: Request) -> Request:
    """A copy without the router-only fields, and without media, which a worker asks for."""
    copy = deepcopy(request)
    for name in (*_ROUTER_FIELDS, "media"):
        copy.ClearField(name)
    for name in _ROUTER_OUTPUT_FIELDS:
        copy.output_config.ClearField(name)
    return copy


def refuse_router_fields(request: Request) -> None:
    for field, _ in (*request.ListFields(), *request.output_config.ListFields()):
        if field.number in _ROUTER_NUMBERS:
            raise invalid(field.name, "is the router's work: send it there, not to a worker")


def transceiver_state(params: ContextPhaseParams) -> DataTransceiverState:
    try:
        state = DataTransceiverState.FromString(params.opaque_state)
        split_address(source_agent(state).connection_info)
    except (DecodeError, IndexError, ValueError):
        problem = "is malformed: pass on what the context phase returned, unchanged"
        raise invalid(f"{PARAMS}.opaque_state", problem) from None
    return state


def early_lease_id(request: Request) -> bytes:
    """The lease id of a generation-first request. It is shorter than any other lease id."""
    name = request.tenant.name  # two tenants may choose one id
    return with_content(request.context_phase_params.disagg_id.to_bytes(8), name.encode())[:8]


def early_state(request: Request, source: WorkerInfo) -> DataTransceiverState:
    """The transfer state of a generation-first request, built before its lease exists."""
    return DataTransceiverState(
        comm_state=source.comm_state,
        cache_state=source.cache_state,
        lease_id=early_lease_id(request),
        prompt_hash=prompt_hash_of(request),
    )


def is_for_prompt(request: Request) -> bool:
    """Whether its `context_phase_params` are for its prompt. Raises if they are malformed."""
    return transceiver_state(request.context_phase_params).prompt_hash == prompt_hash_of(request)


def prompt_hash_of(request: Request) -> bytes:
    content = adapter_of(request)
    if table := table_of(request):
        content = with_content(content + table.dtype.encode(), table.data)
    if has_media(request):
        content = with_content(content + b"media", b"".join(s.content for s in spans_of(request)))
    token_ids, position_ids = request.input_token_ids[:], request.position_ids[:]
    return hash_prompt(token_ids, position_ids, salt_of(request), content)


def adapter_of(request: Request) -> bytes:
    """The digest of a prepared request's adapter. Empty if it has none."""
    return request.lora_config.entry.digest if request.HasField("lora_config") else b""


def table_of(request: Request) -> Tensor | None:
    """The embedding table for a prepared request's virtual tokens."""
    has_table = request.HasField("prompt_tuning_config")
    return request.prompt_tuning_config.embedding_table if has_table else None


def count_virtual_tokens(request: Request) -> int:
    """How many ids past the vocabulary a prepared request may use."""
    if (table := table_of(request)) is not None:
        return table.shape[0]
    return request.lora_config.entry.num_virtual_tokens if request.HasField("lora_config") else 0


def source_agent(state: DataTransceiverState) -> AgentState:
    return agent_of(state.comm_state)


def agent_of(comm_state: CommState) -> AgentState:
    return comm_state.ranks[comm_state.self_idx].agent_state
