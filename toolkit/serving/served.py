"""One version of one model: its queue, its batches, and workers that are replaced when they die."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from toolkit import progress
from toolkit.backends import Backend, Tensors
from toolkit.backends.batch_axes import batch_size
from toolkit.backends.checks.shapes import Conformer
from toolkit.builds.environments import Environment
from toolkit.bundle import Bundle
from toolkit.errors import InputError, SystemFault, ToolkitError, unexpected
from toolkit.hardware import Layout
from toolkit.serving.instance import Instance
from toolkit.serving.refusals import Overloaded, Unavailable
from toolkit.serving.statistics import Statistics

# With no tuned batch, one may take about this long, and have so many rows.
_BATCH_SECONDS, _MOST_ROWS = 0.01, 256
_LONGEST_PAUSE = 30.0


@dataclass(frozen=True)
class Plan:
    name: str
    version: str
    bundle: Bundle
    backend: Backend
    environment: Environment
    layout: Layout
    max_batch: int | None
    max_queue: int
    timeout: float
    # The names that clients know inputs and outputs by, where those are not the model's own.
    aliases: Mapping[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Job:
    # Tensors, or a pipeline's instances.
    content: Any
    options: dict[str, Any] | None
    rows: int
    # Equal for jobs that can share a batch.
    kind: Hashable
    future: "asyncio.Future[Any]"
    arrived: int = field(default_factory=time.perf_counter_ns)


@dataclass
class _Running:
    jobs: list[_Job]
    sent: int
    alarm: asyncio.TimerHandle


class Served:
    """Everything here happens in the event loop's thread."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.info, self.statistics = plan, plan.bundle.info, Statistics()
        self.max_batch, self.labels = 1, plan.bundle.labels() or ()
        self._conformed = Conformer(self.info)
        self._queue: deque[_Job] = deque()
        self._idle: deque[Instance] = deque()
        self._running: dict[Instance, _Running] = {}
        self._restarts: set[asyncio.Task[None]] = set()
        self._is_closing = self._is_broken = False

    @property
    def workers(self) -> int:
        return len(self._idle) + len(self._running)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def is_ready(self) -> bool:
        return self.workers > 0 and not self._is_closing

    async def start(self) -> None:
        places = self.plan.layout.cpus or [None] * self.plan.layout.instances
        try:
            # The first replays the Bundle and fills any compiler's cache for the others.
            await self._add_instance(places[0])
            for failure in await asyncio.gather(
                *map(self._add_instance, places[1:]), return_exceptions=True
            ):
                if failure:
                    raise failure
        except BaseException:
            self._close_instances()
            raise

    async def stop(self) -> None:
        """What was accepted is finished first."""
        self._is_closing = True
        while jobs := [*self._queue, *(j for own in self._running.values() for j in own.jobs)]:
            await asyncio.wait([job.future for job in jobs], timeout=1)
            await asyncio.sleep(0.01)
            self._queue = deque(job for job in self._queue if not job.future.done())
        for task in self._restarts:
            task.cancel()
        await asyncio.gather(*self._restarts, return_exceptions=True)
        self._close_instances()

    def check_room(self) -> None:
        """Refuse a request that could not be taken, before any work goes into reading it."""
        if self._is_closing or (self._is_broken and not self.workers):
            self.statistics.refused += 1
            raise Unavailable(
                f"{self.plan.name} is {'stopping' if self._is_closing else 'down'}.",
                "Try again later.",
            )
        if len(self._queue) >= self.plan.max_queue:
            self.statistics.refused += 1
            raise Overloaded(
                f"{self.plan.name} has {self.queued} requests waiting.", "Try again later."
            )

    def infer(self, inputs: Mapping[str, Any]) -> "asyncio.Future[Any]":
        tensors = self._conformed(inputs)
        sizes = {value.shape[:1] for value in tensors.values()}
        rows = batch_size(self.info, tensors)
        shapes = tuple(tensors[spec.name].shape[1:] for spec in self.info.inputs)
        return self._accept(tensors, None, rows, shapes if len(sizes) == 1 else object())

    def predict(self, instances: list[Any], options: dict[str, Any]) -> "asyncio.Future[Any]":
        # The first instance decides how a pipeline reads the others, so only like forms share one.
        forms = {tuple(own) if isinstance(own, dict) else type(own) for own in instances}
        kind = (repr(options), *forms) if len(forms) == 1 else object()
        return self._accept(instances, options, len(instances), kind)

    def _accept(
        self, content: Any, options: dict[str, Any] | None, rows: int, kind: Hashable
    ) -> "asyncio.Future[Any]":
        self.check_room()
        job = _Job(content, options, rows, kind, asyncio.get_running_loop().create_future())
        self._queue.append(job)
        self._dispatch()
        return job.future

    def _dispatch(self) -> None:
        """Nothing waits for company: a batch is whatever queued up while the workers were busy."""
        while self._idle and (jobs := self._next_batch()):
            instance, options, sent = self._idle.popleft(), jobs[0].options, time.perf_counter_ns()
            sizes, contents = [job.rows for job in jobs], [job.content for job in jobs]
            try:
                if options is None:
                    instance.send((sizes, None, None), contents)
                else:
                    instance.send((sizes, [own for part in contents for own in part], options), ())
            except Exception as error:
                self._idle.appendleft(instance)
                self._fail(jobs, unexpected(error))
                continue
            alarm = asyncio.get_running_loop().call_later(self.plan.timeout, instance.kill)
            self._running[instance] = _Running(jobs, sent, alarm)

    def _next_batch(self) -> list[_Job]:
        queue = self._queue
        while queue and queue[0].future.done():
            queue.popleft()
        if not queue:
            return []
        batch = [first := queue.popleft()]
        # Each idle worker gets its share, as two half batches at once beat one whole.
        room = min(self.max_batch - first.rows, len(queue) // len(self._idle) * first.rows)
        for job in list(queue) if room > 0 else ():
            if job.kind == first.kind and job.rows <= room and not job.future.done():
                queue.remove(job)
                batch.append(job)
                room -= job.rows
        return batch

    def _answered(self, instance: Instance, message: Any, tensors: list[Tensors]) -> None:
        running, now = self._running.pop(instance), time.perf_counter_ns()
        running.alarm.cancel()
        self._idle.append(instance)
        self._dispatch()
        (computed, results), outputs = message, iter(tensors)
        self.statistics.note_batch(sum(job.rows for job in running.jobs), computed)
        for job, result in zip(running.jobs, results, strict=True):
            if isinstance(result, tuple):
                kind = InputError if result[0] == InputError.exit_code else SystemFault
                self._fail([job], kind(*result[1:]))
                continue
            result = next(outputs) if result is None else result
            self.statistics.note_success(
                job.rows, running.sent - job.arrived, now - running.sent, computed
            )
            if not job.future.done():
                job.future.set_result(result)

    def _fail(self, jobs: Sequence[_Job], error: ToolkitError) -> None:
        for job in jobs:
            self.statistics.stages["fail"].add(time.perf_counter_ns() - job.arrived)
            if not job.future.done():
                job.future.set_exception(error)

    async def _add_instance(self, cpus: Sequence[int] | None) -> None:
        plan = self.plan
        instance = Instance(plan.environment, plan.layout.threads, cpus)
        loading = asyncio.ensure_future(asyncio.to_thread(instance.load, plan.bundle, plan.backend))
        try:
            found = await asyncio.shield(loading)
        except BaseException:
            # The thread must be done with the worker before that is closed.
            instance.kill()
            with suppress(ToolkitError):
                await loading
            instance.close()
            raise
        usual = min(max(int(_BATCH_SECONDS / found.row_seconds), 1), _MOST_ROWS)
        self.max_batch, self._is_broken = plan.max_batch or usual if found.can_batch else 1, False
        instance.watch(partial(self._answered, instance), partial(self._died, instance, cpus))
        self._idle.append(instance)
        self._dispatch()

    def _died(self, instance: Instance, cpus: Sequence[int] | None) -> None:
        how = "died"
        if running := self._running.pop(instance, None):
            running.alarm.cancel()
            if time.perf_counter_ns() - running.sent >= self.plan.timeout * 1e9:
                how = f"gave no answer in {self.plan.timeout:g} s and was stopped"
            self._fail(
                running.jobs, Unavailable(f"The worker for {self.plan.name} {how}.", "Try again.")
            )
        else:
            self._idle.remove(instance)
        instance.close()
        progress.warn(f"A worker for {self.plan.name} {how}. It is being restarted.")
        self.statistics.restarts += 1
        self._restarts.add(task := asyncio.ensure_future(self._restart(cpus)))
        task.add_done_callback(self._restarts.discard)

    async def _restart(self, cpus: Sequence[int] | None) -> None:
        pause = 0.5
        while True:
            try:
                return await self._add_instance(cpus)
            except (ToolkitError, OSError) as error:
                progress.warn(f"A worker for {self.plan.name} could not be restarted. {error}")
            self._is_broken = True
            if not self.workers:
                waiting, self._queue = self._queue, deque()
                self._fail(waiting, Unavailable(f"{self.plan.name} is down.", "Try again later."))
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    def _close_instances(self) -> None:
        while self._idle:
            self._idle.pop().close()
