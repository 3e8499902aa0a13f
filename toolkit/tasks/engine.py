"""Passing batches through a model for a task: their size, the cores, the progress and the time."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Self

from toolkit import progress
from toolkit.backends import Session, Tensors
from toolkit.backends.batch_axes import with_batch_size
from toolkit.bundle import BundleInfo

# Some rows' positions, and their inputs or outputs.
Batch = tuple[Sequence[int], Tensors]


class Engine:
    """For one piece of work by one thread. Leaving it warns of any texts that were cut."""

    def __init__(
        self,
        info: BundleInfo,
        session: Session,
        advance: progress.Advance | None = None,
        *,
        most_rows: int | None = None,
        lanes: int = 1,
        keeps_outputs: bool = False,
    ) -> None:
        """`lanes` calls are in `session` at once.

        With `keeps_outputs`, a prediction also holds the outputs that its task does not decode.
        """
        self.keeps_outputs = keeps_outputs
        self._info, self._session, self._advance, self._lanes = info, session, advance, lanes
        singly = info.quantization is not None and info.quantization.rows_singly
        tuned = info.tuning.batch if info.tuning and info.tuning.goal == "throughput" else None
        # That was tuned on rows as they come. Texts that are grouped by length do better.
        self.most_rows = (
            1 if singly else info.fixed_batch or most_rows or (None if info.text else tuned)
        )
        # Padding moves the last bit of a sum, and only float32 leaves it at that.
        self.may_pad = info.is_exact
        self.seconds: dict[str, float] = defaultdict(float)
        self._stage, self._since = "decoding", time.perf_counter()
        self._cut: Counter[tuple[str, int]] = Counter()
        self._examples = 0
        self._warned: set[str] = set()

    def outputs(self, batches: Iterable[Batch], rows: int, examples: int) -> Iterator[Batch]:
        """The batches hold so many `rows`, made of so many `examples`."""
        self._examples += examples
        calls = self._prepared(batches)
        for places, outputs in self._in_lanes(calls) if self._lanes > 1 else self._in_turn(calls):
            # ONNX Runtime gives texts as arrays of Python objects.
            yield places, {k: v.astype(str) if v.dtype == object else v for k, v in outputs.items()}
            if self._advance:
                self._advance(len(places) * examples / rows)

    def _prepared(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        remaining = iter(batches)
        while True:
            with self.stage("preprocessing"):
                if (batch := next(remaining, None)) is None:
                    return
            yield batch[0], fit_batch(self._info, batch[1])

    def _in_turn(self, calls: Iterable[Batch]) -> Iterator[Batch]:
        for places, inputs in calls:
            with self.stage("inference"):
                outputs = self._session.infer(inputs)
            yield places, outputs

    def _in_lanes(self, calls: Iterable[Batch]) -> Iterator[Batch]:
        pool = ThreadPoolExecutor(self._lanes)
        waiting: deque[tuple[Sequence[int], Future[Tensors]]] = deque()
        try:
            for places, inputs in calls:
                waiting.append((places, pool.submit(self._session.infer, inputs)))
                if len(waiting) > 2 * self._lanes:
                    places, future = waiting.popleft()
                    yield places, future.result()
            yield from ((places, future.result()) for places, future in waiting)
        finally:
            pool.shutdown(cancel_futures=True)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Count the time under this name, less that of any stage inside."""
        outer = self._turn_to(name)
        try:
            yield
        finally:
            self._turn_to(outer)

    def _turn_to(self, name: str) -> str:
        last, now = self._stage, time.perf_counter()
        self.seconds[last] += now - self._since
        self._stage, self._since = name, now
        return last

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            progress.warn(text)

    def note_cut(self, count: int, length: int, what: str = "texts") -> None:
        if count:
            self._cut[what, length] += count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._turn_to(self._stage)
        for (what, length), count in self._cut.items():
            progress.warn(f"{count:,} of {self._examples:,} {what} were cut to {length} tokens.")


def fit_batch(info: BundleInfo, inputs: Tensors) -> Tensors:
    """Repeat or drop rows for a model that takes only one batch size."""
    size = info.fixed_batch
    return inputs if size is None else with_batch_size(info, inputs, size)
