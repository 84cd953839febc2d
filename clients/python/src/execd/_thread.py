"""Runs coroutines for blocking callers, on one event loop in a thread of its own."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

R = TypeVar("R")

_EXIT_TIMEOUT = 2.0
# By process, since a fork has no threads of its parent's.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    if os.getpid() not in _loops:
        new = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), new) is new:
            threading.Thread(target=new.run_forever, name="execd", daemon=True).start()
        else:
            new.close()
    return _loops[os.getpid()]


@atexit.register
def _leave() -> None:
    """Ends the connections as `asyncio.run` would, so that each sends its pending kills."""

    async def cancel_all() -> None:
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)

    if loop := _loops.get(os.getpid()):
        with contextlib.suppress(concurrent.futures.TimeoutError):
            asyncio.run_coroutine_threadsafe(cancel_all(), loop).result(_EXIT_TIMEOUT)


def wait(coroutine: Coroutine[Any, Any, R]) -> R:
    """Gives a coroutine's result. An interrupt cancels it, and is passed on once it has cleaned up."""
    loop, done = _loop(), threading.Event()
    tasks: list[asyncio.Task[R]] = []

    def start() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(lambda _: done.set())

    loop.call_soon_threadsafe(start)
    try:
        done.wait()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        done.wait()
        raise
    return tasks[0].result()


def begin(coroutine: Coroutine[Any, Any, R]) -> concurrent.futures.Future[R]:
    """Starts a coroutine, and does not wait for it."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


async def awaited(coroutine: Coroutine[Any, Any, R]) -> R:
    """Gives a coroutine's result to another event loop, which can also cancel it."""
    return await asyncio.wrap_future(begin(coroutine))


def iterate(items: AsyncIterator[R]) -> Iterator[R]:
    async def take() -> list[R]:
        async for item in items:
            return [item]
        return []

    while taken := wait(take()):
        yield from taken
