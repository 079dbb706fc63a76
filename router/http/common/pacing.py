"""Large bodies and replies take turns, so that however many there are, none holds the loop long."""

import asyncio
import weakref

_locks = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


async def wait_for_turn() -> None:
    """Of all who wait, one goes on in each pass of the event loop."""
    async with _locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)
