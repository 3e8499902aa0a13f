"""One version of a served model: its request queue, dynamic batching, and its workers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from toolkit import progress
from toolkit.backends import Tensors
from toolkit.backends.batch_axes import batch_size
from toolkit.backends.checks.shapes import InputValidator
from toolkit.errors import ToolkitError, unexpected
from toolkit.serving.errors import Overloaded, Unavailable
from toolkit.serving.model_worker import Batch, BatchResult
from toolkit.serving.plans import Plan
from toolkit.serving.statistics import StageStatistics, Statistics
from toolkit.serving.worker_handle import WorkerHandle
from toolkit.tasks import task_of

# Unless the batch size is given or tuned, a batch takes about this long, up to this many rows.
_BATCH_SECONDS, _MAX_BATCH_ROWS = 0.01, 256
_MAX_RESTART_DELAY = 30.0


@dataclass(eq=False)
class _Request:
    # Tensors if `options` is None, and otherwise texts, images or rows for the pipeline.
    inputs: Any
    options: dict[str, Any] | None
    rows: int
    # Requests can share a batch if their keys are equal.
    batch_key: Hashable
    task: str | None = None
    # Gets the index of one of its inputs, and the next piece of the answer to that.
    on_text: Callable[[int, str], None] | None = None
    future: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    arrived_ns: int = field(default_factory=time.perf_counter_ns)


@dataclass
class _RunningBatch:
    requests: list[_Request]
    sent_ns: int
    timeout: asyncio.TimerHandle


class ServedModel:
    """Queues requests for a model's workers, and restarts any worker that dies.

    Every method must be called in the event loop's thread.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.name, self.info = plan, plan.name, plan.bundle.info
        self.task = task_of(plan.bundle)
        # The model's inputs and outputs, by the names that clients use.
        self.inputs = {plan.aliases.get(spec.name, spec.name): spec for spec in self.info.inputs}
        self.outputs = {plan.aliases.get(spec.name, spec.name): spec for spec in self.info.outputs}
        self.labels = plan.bundle.labels() or ()
        self.statistics = Statistics()
        self.stages = StageStatistics(self.name, self.info) if self.info.cascade else None
        self.max_batch, self.created = 1, int(time.time())
        self._conform = InputValidator(self.info)
        self._queue: deque[_Request] = deque()
        self._idle: deque[WorkerHandle] = deque()
        self._running: dict[WorkerHandle, _RunningBatch] = {}
        self._restarts: set[asyncio.Task[None]] = set()
        self._is_stopping = self._restart_failed = False

    @property
    def worker_count(self) -> int:
        return len(self._idle) + len(self._running)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def is_ready(self) -> bool:
        return self.worker_count > 0 and not self._is_stopping

    async def start(self) -> None:
        first, *others = self.plan.layout.cpus or [None] * self.plan.layout.instances
        try:
            # One worker starts first. It checks that the model reproduces its reference outputs,
            # and fills any compiler's cache, so that the others need do neither.
            await self._add_worker(first)
            for error in await asyncio.gather(
                *map(self._add_worker, others), return_exceptions=True
            ):
                if error:
                    raise error
        except BaseException:
            self._close_workers()
            raise

    async def stop(self) -> None:
        """Finish the requests that were accepted, and then end the workers."""
        self._is_stopping = True
        while self._running or any(not request.future.done() for request in self._queue):
            await asyncio.sleep(0.01)
        for task in self._restarts:
            task.cancel()
        await asyncio.gather(*self._restarts, return_exceptions=True)
        self._close_workers()

    def check_capacity(self) -> None:
        """Raise if a request would be refused now. Call this before the work of decoding one."""
        if self._is_stopping or (self._restart_failed and not self.worker_count):
            self.statistics.refused += 1
            state = "stopping" if self._is_stopping else "down"
            raise Unavailable(f"{self.name} is {state}.", "Try again later.")
        if len(self._queue) >= self.plan.sizing.max_queue:
            self.statistics.refused += 1
            raise Overloaded(f"{self.name} has {self.queued} requests waiting.", "Try again later.")

    def infer(self, inputs: Mapping[str, Any]) -> asyncio.Future[Any]:
        """Queue tensors, named as the model names them. The future gets the output tensors."""
        tensors = self._conform(inputs)
        has_equal_rows = len({value.shape[:1] for value in tensors.values()}) == 1
        shapes = tuple(tensors[spec.name].shape[1:] for spec in self.info.inputs)
        # A new object equals no other key, so such a request runs in a batch of its own.
        key = shapes if has_equal_rows else object()
        return self._enqueue(_Request(tensors, None, batch_size(self.info, tensors), key))

    def predict(
        self,
        instances: list[Any],
        options: dict[str, Any],
        task: str | None = None,
        on_text: Callable[[int, str], None] | None = None,
    ) -> asyncio.Future[Any]:
        """Queue texts, images or rows for the pipeline, or for `task`. Each gets a prediction."""
        # A pipeline expects every input to have the type, or the keys, of the first in its batch.
        forms = {tuple(item) if isinstance(item, dict) else type(item) for item in instances}
        # A reranker's cascade compares the documents of a call, so it must see no one else's.
        can_share = len(forms) == 1 and not (self.info.rescoring and "query" in options)
        key = (task, repr(options), *forms) if can_share else object()
        return self._enqueue(_Request(instances, options, len(instances), key, task, on_text))

    def _enqueue(self, request: _Request) -> asyncio.Future[Any]:
        self.check_capacity()
        self._queue.append(request)
        self._dispatch()
        return request.future

    def _dispatch(self) -> None:
        """Give each idle worker a batch. No request is held back to wait for others."""
        while self._idle and (requests := self._take_batch()):
            worker, sent_ns = self._idle.popleft(), time.perf_counter_ns()
            rows, options = [request.rows for request in requests], requests[0].options
            try:
                if options is None:
                    tensors = [request.inputs for request in requests]
                    worker.send(Batch(rows, instances=[], options=None), tensors)
                else:
                    instances = [item for request in requests for item in request.inputs]
                    worker.send(Batch(rows, instances, options, requests[0].task), ())
            except Exception as error:
                self._idle.appendleft(worker)
                self._fail(requests, unexpected(error))
                continue
            timeout = asyncio.get_running_loop().call_later(self.plan.sizing.timeout, worker.kill)
            self._running[worker] = _RunningBatch(requests, sent_ns, timeout)

    def _take_batch(self) -> list[_Request]:
        """Remove the oldest live request from the queue, with others that can share its batch."""
        queue = self._queue
        while queue and queue[0].future.done():
            queue.popleft()
        if not queue:
            return []
        first = queue.popleft()
        batch = [first]
        # The queue is divided among the idle workers: two half batches at once finish sooner.
        room = min(self.max_batch - first.rows, len(queue) // len(self._idle) * first.rows)
        for other in list(queue) if room > 0 else ():
            if (
                other.batch_key == first.batch_key
                and other.rows <= room
                and not other.future.done()
            ):
                queue.remove(other)
                batch.append(other)
                room -= other.rows
        return batch

    def _on_result(
        self, worker: WorkerHandle, reply: BatchResult, tensors: Iterable[Tensors]
    ) -> None:
        batch = self._running.pop(worker)
        worker_ns = time.perf_counter_ns() - batch.sent_ns
        batch.timeout.cancel()
        self._idle.append(worker)
        self._dispatch()
        self.statistics.add_batch(sum(request.rows for request in batch.requests), reply.compute_ns)
        if self.stages:
            self.stages.add_answers(reply.stage_counts)
        outputs = iter(tensors)
        for request, result in zip(batch.requests, reply.results, strict=True):
            if isinstance(result, ToolkitError):
                self._fail([request], result)
                continue
            # Output tensors come through shared memory, and leave a None in `results`.
            answer = next(outputs) if result is None else result
            queue_ns = batch.sent_ns - request.arrived_ns
            self.statistics.add_success(request.rows, queue_ns, worker_ns, reply.compute_ns)
            if not request.future.done():
                request.future.set_result(answer)

    def _on_text(self, worker: WorkerHandle, row: int, text: str) -> None:
        """Pass on a piece of an answer, or stop that answer if nobody waits for it any more."""
        batch = self._running[worker]
        # The timeout is for a worker that has hung, and not for a long answer.
        batch.timeout.cancel()
        batch.timeout = asyncio.get_running_loop().call_later(self.plan.sizing.timeout, worker.kill)
        request, index = [(own, at) for own in batch.requests for at in range(own.rows)][row]
        if request.future.done():
            worker.cancel(row)
        elif request.on_text and text:
            request.on_text(index, text)

    def _on_audit(self, has_disagreed: bool) -> None:
        assert self.stages
        self.stages.add_audit(has_disagreed)

    def _fail(self, requests: Iterable[_Request], error: ToolkitError) -> None:
        for request in requests:
            self.statistics.stages["fail"].add(time.perf_counter_ns() - request.arrived_ns)
            if not request.future.done():
                request.future.set_exception(error)

    async def _add_worker(self, cpus: Sequence[int] | None) -> None:
        plan = self.plan
        worker = WorkerHandle(plan.environment, plan.layout.threads, cpus)
        load = partial(worker.load, plan.bundle, plan.backend, plan.sizing.audit)
        loading = asyncio.create_task(asyncio.to_thread(load))
        try:
            capabilities = await asyncio.shield(loading)
        except BaseException:
            # The loading thread must be done with the worker before the worker is closed.
            worker.kill()
            with suppress(ToolkitError):
                await loading
            worker.close()
            raise
        default = capabilities.usual_batch or min(
            max(int(_BATCH_SECONDS / capabilities.seconds_per_row), 1), _MAX_BATCH_ROWS
        )
        self.max_batch = (plan.sizing.max_batch or default) if capabilities.can_batch else 1
        self._restart_failed = False
        worker.watch(
            partial(self._on_result, worker),
            self._on_audit,
            partial(self._on_text, worker),
            partial(self._on_death, worker, cpus),
        )
        self._idle.append(worker)
        self._dispatch()

    def _on_death(self, worker: WorkerHandle, cpus: Sequence[int] | None) -> None:
        how, limit = "died", self.plan.sizing.timeout
        if batch := self._running.pop(worker, None):
            batch.timeout.cancel()
            if time.perf_counter_ns() - batch.sent_ns >= limit * 1e9:
                how = f"gave no answer in {limit:g} s and was stopped"
            error = Unavailable(f"The worker for {self.name} {how}.", "Try again.")
            self._fail(batch.requests, error)
        else:
            self._idle.remove(worker)
        worker.close()
        progress.warn(f"A worker for {self.name} {how}. It is being restarted.")
        self.statistics.restarts += 1
        task = asyncio.create_task(self._restart(cpus))
        self._restarts.add(task)
        task.add_done_callback(self._restarts.discard)

    async def _restart(self, cpus: Sequence[int] | None) -> None:
        """Start a worker, retrying with exponential backoff."""
        delay = 1.0
        while True:
            try:
                return await self._add_worker(cpus)
            except (ToolkitError, OSError) as error:
                progress.warn(f"A worker for {self.name} could not be restarted. {error}")
            self._restart_failed = True
            if not self.worker_count:
                self._fail(self._queue, Unavailable(f"{self.name} is down.", "Try again later."))
                self._queue.clear()
            await asyncio.sleep(delay)
            delay = min(2 * delay, _MAX_RESTART_DELAY)

    def _close_workers(self) -> None:
        while self._idle:
            self._idle.pop().close()
