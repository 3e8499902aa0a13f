"""Running a task's batches through a model, with progress, timing and warnings."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from toolkit import progress
from toolkit.backends import Session, Tensors
from toolkit.backends.batch_axes import with_batch_size
from toolkit.backends.cascade import STAGE_OUTPUT
from toolkit.bundle import BundleInfo

# The indices of some rows, and their inputs or outputs.
Batch = tuple[Sequence[int], Tensors]
# Gets an example's index and the next piece of its answer, and returns whether to stop that answer.
OnText = Callable[[int, str], bool]
_R = TypeVar("_R")


class BatchRunner:
    """Runs the batches of one piece of work, for one thread.

    As a context manager, it warns on exit of any texts that were truncated.
    """

    def __init__(
        self,
        info: BundleInfo,
        session: Session,
        advance: progress.Advance | None = None,
        *,
        max_rows: int | None = None,
        parallel_calls: int = 1,
        keeps_outputs: bool = False,
        counts_tokens: bool = False,
        on_text: OnText | None = None,
    ) -> None:
        """With `keeps_outputs`, predictions also hold the outputs that the task does not decode."""
        self.keeps_outputs, self._counts_tokens = keeps_outputs, counts_tokens
        self._info, self._session, self._advance = info, session, advance
        self._parallel_calls, self.on_text = parallel_calls, on_text
        needs_single_rows = info.quantization is not None and info.quantization.rows_singly
        self.max_rows = 1 if needs_single_rows else info.fixed_batch or max_rows
        tuning = info.tuning
        self.tuned_batch = tuning.batch if tuning and tuning.goal == "throughput" else None
        # Padding changes the last bit of a sum. Only in float32 does the change stay that small.
        self.may_pad = info.is_exact
        # A cascade removes any padding, and one scale for a whole batch would depend on it.
        self.has_buckets = not (info.is_exact or needs_single_rows or info.cascade)
        self.seconds: dict[str, float] = defaultdict(float)
        self._stage, self._stage_began = "decoding", time.perf_counter()
        self._truncated: Counter[tuple[str, int]] = Counter()
        self._example_count = 0
        self._warned: set[str] = set()

    def run(self, batches: Iterable[Batch], rows: int, examples: int) -> Iterator[Batch]:
        """Yield each batch's outputs. In all, the batches hold `rows` rows of `examples` inputs."""
        self._example_count += examples
        run = self._run_in_parallel if self._parallel_calls > 1 else self._run_in_turn
        for indices, outputs in run(self._timed_inputs(batches)):
            # ONNX Runtime gives texts as arrays of Python objects.
            yield (
                indices,
                {k: v.astype(str) if v.dtype == object else v for k, v in outputs.items()},
            )
            if self._advance:
                self._advance(len(indices) * examples / rows)

    def run_each(
        self, count: int, prepare: Callable[[int], tuple[Tensors, Callable[[Tensors], _R]]]
    ) -> Iterator[_R]:
        """Run inputs one at a time. `prepare` gives one's tensors and what decodes its outputs.

        With parallel calls, each thread takes an input all the way, so the stages overlap too.
        """

        def whole(index: int) -> _R:
            inputs, decode = prepare(index)
            return decode(self._session.infer(fit_batch(self._info, inputs)))

        if self._parallel_calls == 1:
            for index in range(count):
                with self.stage("preprocessing"):
                    inputs, decode = prepare(index)
                ((_, outputs),) = self.run([([0], inputs)], 1, 1)
                yield decode(outputs)
            return
        pool = ThreadPoolExecutor(self._parallel_calls)
        try:
            for result in pool.map(whole, range(count)):
                self.note_answered(1)
                yield result
        finally:
            pool.shutdown(cancel_futures=True)

    def with_stages(self, others: list[dict[str, Any]], outputs: Tensors) -> list[dict[str, Any]]:
        """Add to each row's further keys the stage of a cascade that answered it."""
        if not (self._info.cascade and STAGE_OUTPUT in outputs):
            return others
        names, stages = self._info.cascade.stage_names, outputs[STAGE_OUTPUT].tolist()
        return [own | {"stage": names[at]} for own, at in zip(others, stages, strict=False)]

    def with_token_counts(
        self, predictions: list[dict[str, Any]], counts: Sequence[int], cut: Iterable[int]
    ) -> list[dict[str, Any]]:
        """Add each input's `tokens` and `is_cut`, if this runner is to count them."""
        if not self._counts_tokens:
            return predictions
        long = set(cut)
        return [
            own | {"tokens": counts[index], "is_cut": index in long}
            for index, own in enumerate(predictions)
        ]

    def note_answered(self, examples: int) -> None:
        """Count examples that were answered without `run`."""
        self._example_count += examples
        if self._advance:
            self._advance(examples)

    def advance(self, examples: float) -> None:
        """Report progress that `run` does not, such as a part of a long recording."""
        if self._advance:
            self._advance(examples)

    @property
    def engine(self) -> Any:
        """The TextEngine or SpeechEngine of a model that an engine runs in this process."""
        return getattr(self._session, "engine", self._session)

    def note_classes(self, predictions: Sequence[dict[str, Any]]) -> None:
        """Take note of a classifier's predictions. Only a runner that records has a use for it."""

    def run_component(self, name: str, inputs: Tensors) -> Tensors:
        """Run one batch through another of the Bundle's components."""
        session: Any = self._session
        with self.stage("inference"):
            return dict(session.component(name).infer(inputs))

    def _timed_inputs(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        remaining = iter(batches)
        while True:
            with self.stage("preprocessing"):
                if (batch := next(remaining, None)) is None:
                    return
            yield batch[0], fit_batch(self._info, batch[1])

    def _run_in_turn(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for indices, inputs in batches:
            with self.stage("inference"):
                outputs = self._session.infer(inputs)
            yield indices, outputs

    def _run_in_parallel(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        pool = ThreadPoolExecutor(self._parallel_calls)
        waiting: deque[tuple[Sequence[int], Future[Tensors]]] = deque()
        try:
            for indices, inputs in batches:
                waiting.append((indices, pool.submit(self._session.infer, inputs)))
                if len(waiting) > 2 * self._parallel_calls:
                    indices, future = waiting.popleft()
                    yield indices, future.result()
            yield from ((indices, future.result()) for indices, future in waiting)
        finally:
            pool.shutdown(cancel_futures=True)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Count the time under this name, except for the time of any stage inside.

        The counts mean nothing if there are parallel calls.
        """
        outer = self._switch_stage(name)
        try:
            yield
        finally:
            self._switch_stage(outer)

    def _switch_stage(self, name: str) -> str:
        last, now = self._stage, time.perf_counter()
        self.seconds[last] += now - self._stage_began
        self._stage, self._stage_began = name, now
        return last

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            progress.warn(text)

    def note_truncated(self, count: int, length: int, what: str = "texts") -> None:
        if count:
            self._truncated[what, length] += count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._switch_stage(self._stage)
        self.warn_of_truncation()

    def warn_of_truncation(self) -> None:
        total = self._example_count
        for (what, length), count in self._truncated.items():
            progress.warn(f"{count:,} of {total:,} {what} were cut to {length} tokens.")


def fit_batch(info: BundleInfo, inputs: Tensors) -> Tensors:
    """Repeat or drop rows for a model that takes only one batch size."""
    size = info.fixed_batch
    return inputs if size is None else with_batch_size(info, inputs, size)


def index_ranges(count: int, size: int) -> Iterator[range]:
    """Divide the indices below `count` into runs of at most `size`."""
    return (range(start, min(start + size, count)) for start in range(0, count, size))
