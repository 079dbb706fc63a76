"""The runner's side of the requests that need more than plain sampling, by id and by row."""

from torch import Tensor

from ...core.utils.errors import SetupError, internal
from ...kernels.interface import Kernels
from ..sampling.prompt_outputs import LmHead, PromptReader
from ..types.request import EngineRequest
from ..types.runner import RunnerRequest, RunnerSequence
from ..types.runner_output import RowOutput, RunnerOutput
from ..types.scheduler_output import Chunk, NewRow, SchedulerOutput


class RunnerRequests:
    def __init__(self, kernels: Kernels) -> None:
        self.by_row: dict[int, RunnerSequence] = {}
        self._kernels = kernels
        self._by_id: dict[int, RunnerRequest] = {}
        self._readers: dict[RunnerRequest, PromptReader] = {}

    def add(self, request_id: int, request: EngineRequest) -> None:
        self._by_id[request_id] = owner = RunnerRequest(request)
        if request.prompt_outputs:
            reader = PromptReader(self._kernels, request.prompt, request.prompt_outputs)
            self._readers[owner] = reader

    def remove(self, request_id: int) -> None:
        if owner := self._by_id.pop(request_id, None):
            self.by_row = {row: s for row, s in self.by_row.items() if s.owner is not owner}
            self._readers.pop(owner, None)
            owner.sequences.clear()

    def start_rows(self, new_rows: list[NewRow]) -> None:
        for new in new_rows:
            if owner := self._by_id.get(new.request_id):
                self._start_sequence(owner, new)
            else:
                self.by_row.pop(new.row, None)

    def sampling(self, chunks: list[Chunk]) -> dict[int, RunnerSequence]:
        """By their chunks' indices, the sequences for which the sampler has more to do."""
        found = enumerate(self.by_row.get(chunk.row) for chunk in chunks) if self.by_row else ()
        return {i: s for i, s in found if s and not s.has_ended and is_special(s.request)}

    def read_prompt(self, chunk: Chunk, lm_head: LmHead, hidden_states: Tensor) -> None:
        """A failure here is only its own request's."""
        if (sequence := self.by_row.get(chunk.row)) and chunk.prompt_read:
            try:
                self._readers[sequence.owner].read(
                    lm_head, range(*chunk.prompt_read), hidden_states
                )
            except SetupError:  # a rank is lost
                raise
            except Exception as error:
                sequence.owner.failure = internal(error, sequence.request.request_id)

    def finish_step(self, step: SchedulerOutput, output: RunnerOutput) -> None:
        """Extend the sequences by what was sampled, and add their rows to the output."""
        samples = iter(output.samples)
        for chunk in step.chunks if self.by_row else ():
            sampled = next(samples) if chunk.samples else None
            if (sequence := self.by_row.get(chunk.row)) is None:
                continue
            request = sequence.request
            if sampled and not (sequence.is_parent and request.has_many_sequences):
                sequence.append(sampled.token_ids)
            output.rows[chunk.row] = row = RowOutput(sequence.owner.failure)
            if chunk.prompt_read and chunk.prompt_read[1] == len(request.prompt):
                row.prompt_result = self._readers[sequence.owner].result

    def _start_sequence(self, owner: RunnerRequest, new: NewRow) -> None:
        """One that was preempted keeps its processors, and a child forks its parent's."""
        request, known = owner.request, owner.sequences
        token_ids = [*request.prompt, *new.output_token_ids]
        sequence = RunnerSequence(
            owner,
            request,
            new.row,
            new.sequence_index,
            token_ids,
            new.is_parent,
            new.num_draft_computed,
        )
        if earlier := known.get(new.sequence_id):
            sequence.processors, sequence.drafter_state = earlier.processors, earlier.drafter_state
            self._clear_row(earlier)
        elif parent := known.get(new.parent_id):
            sequence.processors = parent.processors and parent.processors.fork()
            # Beams advance in step, so those older than the parent have no more children.
            oldest = next(iter(known))
            while request.beams and len(known[oldest].token_ids) < len(parent.token_ids):
                self._clear_row(known.pop(oldest))
                oldest = next(iter(known))
        known[new.sequence_id] = self.by_row[new.row] = sequence

    def _clear_row(self, sequence: RunnerSequence) -> None:
        """No step says that a row was given up, and it may not be taken again for long."""
        if self.by_row.get(sequence.row) is sequence:
            del self.by_row[sequence.row]


def is_special(request: EngineRequest) -> bool:
    """Whether sampling it takes more than a row of `SamplingTable`."""
    return bool(request.logits_processors or request.token_outputs or request.has_many_sequences)
