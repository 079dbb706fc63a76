"""How `scale` and `roll` reach `up`: through a named actor, which only passes messages on."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...core.utils.errors import SetupError

_PREFIX = "fleet:"  # of the actors' names

Sizes = dict[str, int]
"""How many servers, by role, or for `routers`."""


class Command(NamedTuple):
    sizes: Sizes
    model: str | None = None
    """A checkpoint to roll to."""
    revision: str | None = None


class _ControlActor:
    def __init__(self) -> None:
        self._requests = asyncio.Queue[tuple[Command, asyncio.Future[Sizes | str]]]()
        self._answer = asyncio.Future[Sizes | str]()

    async def send_command(self, command: Command) -> Sizes | str:
        self._requests.put_nowait((command, answer := asyncio.Future()))
        return await answer

    async def take(self) -> Command:
        command, self._answer = await self._requests.get()
        return command

    async def answer(self, outcome: Sizes | str) -> None:
        if not self._answer.done():
            self._answer.set_result(outcome)


class ControlChannel:
    """`up`'s end of the channel. Opening it claims the fleet's name."""

    def __init__(self, name: str) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "max_restarts": -1, "scheduling_strategy": here}
        try:
            self._actor: Any = (
                ray.remote(_ControlActor).options(name=_PREFIX + name, **options).remote()
            )
        except ValueError:
            raise SetupError(
                f"This cluster already has a fleet named {name!r}. Choose another with --ray-name."
            ) from None

    async def serve(self, execute: Callable[[Command], Awaitable[Sizes]]) -> None:
        """Executes commands one at a time, until cancelled."""
        while True:
            command = await self._actor.take.options(max_task_retries=-1).remote()
            try:
                outcome = await execute(command)
            except SetupError as error:
                outcome = str(error)
            with contextlib.suppress(RayActorError):
                await self._actor.answer.remote(outcome)


def send_command(name: str, command: Command) -> Sizes:
    """Returns all of the fleet's sizes, once the command has been executed."""
    try:
        control: Any = ray.get_actor(_PREFIX + name)
        outcome: Any = ray.get(control.send_command.remote(command))
    except ValueError:
        raise SetupError(
            f"This cluster has no fleet named {name!r}. `splitserve up --ray` starts one."
        ) from None
    except RayActorError:
        raise SetupError(f"The fleet named {name!r} went away before it had answered.") from None
    if isinstance(outcome, str):
        raise SetupError(outcome)
    return outcome
