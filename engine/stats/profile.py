"""torch's profiler on the engine's thread.

Stopping it holds the GIL for several times as long as it ran, which would silence the worker until
routers took it for dead. So it runs in short pieces, each written out at once, and never while
the engine is idle.
"""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grpc import StatusCode
from torch.autograd import profiler

from ...core.utils.errors import RequestError, first_line
from ..scheduler.totals import Totals
from ..types.heartbeat import Heartbeat
from ..types.scheduler_output import SchedulerOutput
from .observer import NO_SPAN, Span, StepObserver
from .trace_file import TraceFile

logger = logging.getLogger(__name__)

MAX_PROFILE_BYTES = 256 << 20  # before they are compressed
_PIECE_S = 0.025


@dataclass(frozen=True)
class ProfileOptions:
    stem: Path  # of its files' paths
    start_step: int = 0
    num_steps: int | None = None
    by_stage: bool = False
    with_gpu: bool = False
    with_memory: bool = False
    with_stack: bool = False
    record_shapes: bool = False


@functools.cache
def prepare_profiler() -> None:
    """Call it on the main thread, where torch's tracing library wants to be started."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every piece
    os.environ.setdefault("TEARDOWN_CUPTI", "0")  # setting it up again breaks CUDA graphs
    with profiler.profile(use_kineto=True):
        pass


class Profile(StepObserver):
    """Its methods are for the engine's thread. What fails in it ends only the profile."""

    def __init__(self, options: ProfileOptions, totals: Totals, heartbeat: Heartbeat) -> None:
        phases = ("prefill", "decode") if options.by_stage else ("",)
        stems = {phase: f"{options.stem}-{phase}".removesuffix("-") for phase in phases}
        self._wanted = {p: TraceFile(Path(f"{stem}.trace.json.gz")) for p, stem in stems.items()}
        self.paths = [trace.path for trace in self._wanted.values()]
        self.error: RequestError | None = None
        self._writers: list[threading.Thread] = []
        self._options = options
        self._totals = totals
        self._heartbeat = heartbeat
        self._piece: profiler.profile | None = None
        self._piece_trace: TraceFile | None = None  # once it has a step
        self._piece_start = 0.0
        self._expects_to_record = True
        self._size_bytes = 0

    @property
    def is_over(self) -> bool:
        """Whether it records no more. Its files may not be written yet."""
        return not self._wanted

    def stop(self) -> None:
        with self._guard():
            self._end_piece()
        for phase in list(self._wanted):
            self._write(phase)

    def wait_for_files(self) -> list[Path]:
        """For any other thread, once it is over. A trace with no steps has no file."""
        for writer in self._writers:
            writer.join()
        return [path for path in self.paths if path.exists()]

    def scheduling(self) -> Span:
        """The phase is not known yet. One that is no longer wanted should not be slowed down."""
        if self._expects_to_record and self._is_due():
            self._start_piece()
        return self.mark("schedule")

    def running(self, step: SchedulerOutput | None) -> Span:
        return NO_SPAN if self.is_over else self._running(step)

    def mark(self, name: str) -> Span:
        return NO_SPAN if self._piece is None else self._mark(name)

    @contextlib.contextmanager
    def _running(self, step: SchedulerOutput | None) -> Iterator[None]:
        trace, span, phase = None, NO_SPAN, ""
        if step is not None and self._is_due():
            phase = _phase_of(step) if self._options.by_stage else ""
            trace = self._wanted.get(phase)
            self._expects_to_record = trace is not None
            if trace is not None:
                self._start_piece()
                self._piece_trace = trace
                trace.num_steps += 1
                span = self.mark(_title(self._totals.num_steps + 1, step))
        with span:
            yield
        is_full = trace is not None and trace.num_steps == self._options.num_steps
        is_long = time.monotonic() - self._piece_start > _PIECE_S
        if trace is None or is_full or is_long or self._options.by_stage:
            with self._guard():
                self._end_piece()
        if self.error is not None:
            self.stop()
        elif is_full:
            self._write(phase)

    @contextlib.contextmanager
    def _mark(self, name: str) -> Iterator[None]:
        marks = contextlib.ExitStack()
        with self._guard():
            marks.enter_context(profiler.record_function(name))
        try:
            yield
        finally:
            with self._guard():
                marks.close()

    def _is_due(self) -> bool:
        is_on = not self.is_over and self.error is None
        return is_on and self._totals.num_steps + 1 >= self._options.start_step

    def _start_piece(self) -> None:
        if self._piece is not None:
            return
        options = self._options
        with self._guard(), self._heartbeat.excused():
            piece = profiler.profile(
                use_kineto=True,
                use_device="cuda" if options.with_gpu else None,
                profile_memory=options.with_memory,
                with_stack=options.with_stack,
                record_shapes=options.record_shapes,
            )
            piece.__enter__()
            self._piece, self._piece_start = piece, time.monotonic()

    def _end_piece(self) -> None:
        piece, trace, self._piece, self._piece_trace = self._piece, self._piece_trace, None, None
        if piece is None:
            return
        with self._heartbeat.excused():
            piece.__exit__(None, None, None)
            if trace is not None:
                piece.export_chrome_trace(str(path := trace.new_piece()))
                self._size_bytes += path.stat().st_size  # torch raises nothing if it cannot write
        if self._size_bytes > MAX_PROFILE_BYTES:
            message = f"The profile ended at its limit of {MAX_PROFILE_BYTES >> 20} MiB."
            self._fall_short(StatusCode.RESOURCE_EXHAUSTED, message)

    def _write(self, phase: str) -> None:
        trace = self._wanted[phase]

        def write() -> None:
            with self._guard():
                if trace.write():
                    logger.info(
                        "Wrote a trace of %d steps to %r.", trace.num_steps, str(trace.path)
                    )

        with self._guard():
            (writer := threading.Thread(target=write, name="trace")).start()
            self._writers.append(writer)
        del self._wanted[phase]

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fall_short(StatusCode.INTERNAL, f"The profiler failed: {first_line(error)}")

    def _fall_short(self, status: StatusCode, message: str) -> None:
        if self.error is None:
            logger.warning("%s", message)
            self.error = RequestError(status, message)


def _phase_of(step: SchedulerOutput) -> str:
    return "prefill" if step.stats.num_context_chunks else "decode"


def _title(number: int, step: SchedulerOutput) -> str:
    num_decoded = step.stats.num_decode_tokens
    prompts = f"{step.num_tokens - num_decoded} tokens of {step.stats.num_context_chunks} prompts"
    return f"step {number} ({_phase_of(step)}): {prompts}, {num_decoded} decoding"
