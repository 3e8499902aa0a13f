"""Running an engine's batches side by side, which uses the cores better than one at a time does."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from toolkit.backends.engines.interface import Engine

# With fewer batches than one for so many cores, each batch has all the threads in turn.
_CORES_PER_BATCH = 4

_E = TypeVar("_E", bound=Engine)
_B = TypeVar("_B")
_R = TypeVar("_R")


def run_batches(
    engine: _E, run: Callable[[_E, _B], _R], batches: Iterable[_B]
) -> Iterator[tuple[_B, _R]]:
    """Yield each batch with its result, in order. Only a few batches are read ahead."""
    remaining, count = iter(batches), engine.parallel_calls
    needed = max(count // _CORES_PER_BATCH, 2)
    first = list(islice(remaining, needed if count > 1 else 0))
    if len(first) < needed:
        yield from ((batch, run(engine, batch)) for batch in chain(first, remaining))
        return
    narrow, pool = engine.side_by_side(), ThreadPoolExecutor(count)
    waiting: deque[tuple[_B, Future[_R]]] = deque()
    try:
        for batch in chain(first, remaining):
            waiting.append((batch, pool.submit(run, narrow, batch)))
            if len(waiting) > 2 * count:
                done, future = waiting.popleft()
                yield done, future.result()
        yield from ((done, future.result()) for done, future in waiting)
    finally:
        pool.shutdown(cancel_futures=True)
