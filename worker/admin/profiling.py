"""A worker's `StartProfile` and `StopProfile`."""

import asyncio
import itertools
import time

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.tuning_pb2 import StartProfileRequest, StopProfileRequest

from ...core.protocol.admin import check_profile
from ...core.utils.errors import failed_precondition, first_line, invalid
from ...core.utils.output_dir import make_folder
from ...engine.stats.observer import StepObserver
from ...engine.stats.profile import Profile, ProfileOptions, prepare_profiler
from ..worker import Worker
from .servicer import Outcome


class WorkerProfiling:
    def __init__(self, worker: Worker, output_dir: str) -> None:
        self._worker = worker
        self._output_dir = output_dir
        self._numbers = itertools.count(1)
        self._profile: Profile | None = None  # the last, which may have ended by itself

    async def StartProfile(self, request: StartProfileRequest) -> Outcome:
        engine = self._worker.engine
        check_profile(request)
        if self._profile is not None and not self._profile.is_over:
            return failed_precondition("A profile is running already. Stop it first.")
        options = self._options(request)
        try:
            prepare_profiler()
        except Exception as error:
            message = f"torch's profiler does not start: {first_line(error)}"
            raise failed_precondition(message) from None
        profile = self._profile = Profile(options, engine.totals, engine.heartbeat)
        engine.set_observer(profile)
        return pb.WorkerOutcome(files=map(str, profile.paths))

    async def StopProfile(self, request: StopProfileRequest) -> Outcome:
        """If the profile has already ended by itself, this reports how it went."""
        worker, profile = self._worker, self._profile
        if profile is None:
            return failed_precondition("No profile has been started.")
        await worker.engine.ask(profile.stop)
        if self._profile is profile:
            worker.engine.set_observer(StepObserver())
        files = map(str, await asyncio.to_thread(profile.wait_for_files))
        return pb.WorkerOutcome(error=profile.error and profile.error.to_proto(), files=files)

    def _options(self, request: StartProfileRequest) -> ProfileOptions:
        has_gpu = not self._worker.engine.heartbeat.model_runs_on_cpu
        activities = set(request.activities or ("CPU", "GPU"))
        if activities == {"GPU"} and not has_gpu:
            raise invalid("activities", "has only the GPU, and this worker runs on the CPU")
        folder = make_folder(self._output_dir, request.output_dir, "output_dir")
        when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        return ProfileOptions(
            stem=folder / f"{when}-{self._worker.info.id}-{next(self._numbers)}",
            start_step=request.start_step,
            num_steps=request.num_steps or None,
            by_stage=request.profile_by_stage,
            with_gpu=has_gpu and "GPU" in activities,
            with_memory="MEM" in activities,
            with_stack=request.with_stack,
            record_shapes=request.record_shapes,
        )
