"""Running a step through the model. A plain step never waits for the device."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ...core.config.parallel import WHOLE, Shard
from ...core.config.settings import LoraConfig
from ...kernels.interface import PADDING
from ...kernels.paged_kv import PagedKv
from ...kernels.streams import InputBuffer
from ...models.layers.model import Model
from ..sampling.sampler import Sampler
from ..spec_decode.speculator import Speculator
from ..spec_decode.verify import verify
from ..types.heartbeat import Heartbeat
from ..types.request import EngineRequest
from ..types.runner import Forward, Runner
from ..types.runner_output import RunnerOutput
from ..types.scheduler_output import Chunk, SchedulerOutput
from .communicator import Communicator
from .graphs import Graphs, GraphSizes
from .inputs import InputBuilder
from .requests import RunnerRequests, is_special
from .self_draft import SelfDraftRunner

_PADDING_CHUNK = Chunk(row=0, position=PADDING, token_ids=[0], samples=True)


class ModelRunner(Runner):
    def __init__(
        self,
        model: Model,
        kv: list[PagedKv],
        max_batch_size: int,
        max_num_tokens: int,
        graph_sizes: GraphSizes,
        shard: Shard = WHOLE,
        lora: LoraConfig | None = None,
        communicator: Communicator | None = None,
    ) -> None:
        device, num_rows = model.kernels.device, max_batch_size * shard.layout.num_dp_ranks
        self.heartbeat = Heartbeat(model_runs_on_cpu=device.type == "cpu")
        self.speculator: Speculator | None = None  # set it before the first request
        self._model = model
        self._kv = kv
        self._dp_rank = shard.dp_rank
        self._communicator = communicator or Communicator()
        self._inputs = InputBuilder(model, kv, max_batch_size, max_num_tokens, shard, lora)
        self._graphs = Graphs(model.kernels, graph_sizes, self._inputs.states)
        copy = model.self_draft
        self.self_draft = SelfDraftRunner(copy, self._inputs, num_rows) if copy else None
        self._requests = RunnerRequests(model.kernels)
        self._sampler = Sampler(model.kernels, self._inputs.rows.sampling, self.heartbeat)
        self._sampled_rows = InputBuffer(num_rows, device)
        self._sampled_positions = InputBuffer(num_rows, device)

    def add_request(self, request_id: int, request: EngineRequest) -> None:
        if self.speculator or request.prompt_outputs or is_special(request):
            self._requests.add(request_id, request)

    def remove_request(self, request_id: int) -> None:
        self._requests.remove(request_id)

    def announce(self, step: SchedulerOutput) -> None:
        self._communicator.announce(step)

    def prepare(self, step: SchedulerOutput) -> None:
        self._communicator.prepare(step)
        self._apply_changes(step)

    def forward(self, step: SchedulerOutput) -> Forward:
        """Compute the step's tokens. The result is good until the next call."""
        with self._communicator.in_step(step):
            hidden_states = self.compute(step)
            if reads := [(chunk, chunk.prompt_read) for chunk in step.chunks if chunk.prompt_read]:
                sizes = [end - start for _, (start, end) in reads]  # their lines come last
                hidden_states, *parts = hidden_states.split(
                    [len(hidden_states) - sum(sizes), *sizes]
                )
                for (chunk, _), part in zip(reads, parts, strict=True):
                    self._requests.read_prompt(
                        chunk, functools.partial(self._logits_of, chunk), part
                    )
            slots = self._inputs.wanted_slots[: len(hidden_states)]
            logits = self._communicator.logits(self.lm_head, hidden_states, slots)
        return Forward(logits, hidden_states)

    def sample(self, step: SchedulerOutput, forward: Forward) -> Callable[[], RunnerOutput]:
        chunks = [chunk for chunk in step.chunks if chunk.samples]
        special = self._requests.sampling(chunks)
        if any(chunk.num_drafted for chunk in chunks):
            rows, pending = verify(self._sampler, chunks, special, forward, step.wants_log_probs)
        else:
            rows = self._sampled_rows.fill([chunk.row for chunk in chunks])
            ends = self._sampled_positions.fill([c.position + len(c.token_ids) for c in chunks])
            pending = self._sampler.sample(forward, rows, ends, step.wants_log_probs, special)
        self._inputs.last_samples = (rows, pending.token_ids)

        def wait() -> RunnerOutput:
            self._requests.finish_step(step, output := RunnerOutput(pending.wait()))
            if self.speculator:
                self.speculator.prepare_hand_offs(step, self._requests.by_row, output)
            return output

        return wait

    @property
    def has_drafter(self) -> bool:
        return self.speculator is not None

    def draft(self, step: SchedulerOutput, is_running: Callable[[int], bool]) -> RunnerOutput:
        assert self.speculator is not None
        running = {row: each for row, each in self._requests.by_row.items() if is_running(row)}
        return self.speculator.draft(step, running)

    def compute(self, step: SchedulerOutput) -> Tensor:
        """This rank's part of a forward pass, up to the hidden states."""
        self._apply_changes(step)
        chunks = self._inputs.cross.store(step.chunks) if self._inputs.cross else step.chunks
        has_loras = any(chunk.lora_slot is not None for chunk in chunks)
        key = None if step.is_eager else self._graphs.key_for(chunks, has_loras)
        padding = [_PADDING_CHUNK] * (key.size - len(chunks)) if key else []
        inputs = self._inputs.build(chunks + padding, has_loras, self._communicator)
        forward = self._graphs.get(key, functools.partial(self._model.forward, inputs))
        hidden_states = self._communicator.run_stage(forward)
        return hidden_states[: len(chunks)] if padding else hidden_states

    def lm_head(self, hidden_states: Tensor, lora_slots: list[int]) -> Tensor:
        """This rank's part of the logits. No graph has it, or each would hold on to its own."""
        if self._inputs.loras is None or not lora_slots:
            return self._model.logits(hidden_states)
        return self._model.logits(hidden_states, self._inputs.loras.for_head(lora_slots))

    def capture_graphs(self) -> list[tuple[int, int | None]]:
        if self._model.kernels.device.type == "cpu":
            return []
        # The largest comes first, so that the others fit in the memory that it leaves.
        slots = list[int | None]((0, None) if self._inputs.loras else (None,))
        graphs = list(itertools.product(reversed(self._graphs.sizes.sizes), slots))
        for size, slot in graphs:
            if (size, 0, slot is not None) not in self._graphs.captured:
                self.forward(SchedulerOutput([replace(_PADDING_CHUNK, lora_slot=slot)] * size))
        return graphs

    def forget_graphs(self) -> None:
        self._graphs.captured.clear()
        if self.self_draft:
            self.self_draft.graphs.captured.clear()

    def check_device(self) -> None:
        """After an illegal access, CUDA fails every call."""
        self._inputs.rows.last_sampled.sum().item()

    def _logits_of(self, chunk: Chunk, hidden_states: Tensor) -> Tensor:
        slots = [] if chunk.lora_slot is None else [chunk.lora_slot] * len(hidden_states)
        return self._communicator.logits(self.lm_head, hidden_states, slots)

    def _apply_changes(self, step: SchedulerOutput) -> None:
        self._requests.start_rows(step.new_rows)
        self._inputs.rows.start_rows(step.new_rows)
        self._inputs.rows.update_tables(step.table_updates)
        if self.speculator:
            self.speculator.follow(step)
        if step.lora_loads and self._inputs.loras is not None:
            self._inputs.loras.load(step.lora_loads)
        for group, source, destination, dp_rank in step.block_copies:
            if dp_rank == self._dp_rank:
                self._kv[group].blocks[destination] = self._kv[group].blocks[source]
