"""Turns work that emits events into something to loop over."""

import asyncio
import queue
import sys
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

from coach_pipeline.contract.events import Event, Listener
from coach_pipeline.execution import device_queue


class EventStream:
    """For `for` or `async for`. The work lasts only as long as the loop does."""

    def __init__(self, work: Callable[[Listener, threading.Event], None]) -> None:
        """`work` takes a listener, and a flag that tells it to stop."""
        self._work = work

    def __iter__(self) -> Iterator[Event]:
        # The loop holds the only reference, so leaving it closes the generator at once.
        return self._events(threading.Event())

    async def __aiter__(self) -> AsyncIterator[Event]:
        stop = threading.Event()
        events = self._events(stop)
        worker = ThreadPoolExecutor(1)  # One thread, so that `close` waits for a pending `next`.
        try:
            while event := await asyncio.wrap_future(worker.submit(next, events, None)):
                yield event
        finally:
            stop.set()
            closed = worker.submit(events.close)
            worker.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    def _events(self, stop: threading.Event) -> Generator[Event, None, None]:
        items, wanted = queue.SimpleQueue[Event | BaseException | None](), threading.Semaphore(0)
        caller = device_queue.holder()

        def emit(event: Event) -> None:
            if not stop.is_set():
                items.put(event)
                wanted.acquire()
            if stop.is_set():
                raise GeneratorExit

        def work() -> None:
            device_queue.on_behalf_of.set(caller)
            try:
                self._work(emit, stop)
            except BaseException as error:
                items.put(error)
            else:
                items.put(None)

        (thread := threading.Thread(target=work, daemon=True)).start()
        try:
            while isinstance(item := items.get(), Event):
                yield item
                wanted.release()
            if item:
                raise item
        finally:
            stop.set()
            wanted.release()
            if not sys.is_finalizing():  # Then it cannot run, and the lifeline ends the trainer.
                thread.join()
