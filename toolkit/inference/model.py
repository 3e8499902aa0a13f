"""`toolkit.load`, and the loaded model that it returns."""

import os
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from numpy.typing import ArrayLike, NDArray

from toolkit.backends import BACKENDS, Backend, Session, Settings, Tensors
from toolkit.backends.cascade import STAGE_OUTPUT
from toolkit.backends.checks.loading import (
    backend_for_component,
    blame_the_model,
    blaming_the_model,
    open_checked,
)
from toolkit.backends.checks.shapes import InputValidator
from toolkit.builds import environments
from toolkit.builds.settings import variables
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.errors import InputError
from toolkit.files import using_home
from toolkit.hardware import Machine, default_threads, detect
from toolkit.inference.remote import RemoteSession
from toolkit.inference.session_pool import SessionPool
from toolkit.models.prepare import prepare_with_backend
from toolkit.models.recipes import recipes_from
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.models.tuned import TunedSettings, tuned_settings
from toolkit.processors.runner import BatchRunner
from toolkit.tasks import Prediction, Task

# A model of more bytes is not loaded a second time to run batches side by side.
_MAX_COPY_BYTES = 500_000_000


class Model:
    """A Bundle, loaded on a backend. Threads may share it."""

    def __init__(
        self,
        bundle: Bundle,
        backend: Backend,
        threads: int,
        tuned: TunedSettings | None = None,
        *,
        is_served: bool = False,
        cores: int = 1,
    ) -> None:
        """`cores` is how many cores a pipeline may use to run batches side by side."""
        self.bundle = bundle
        # How many such instances a tuned Bundle does best with here, and at which batch size.
        self.instances = tuned.instances if tuned else 1
        self.batch = tuned.batch if tuned else None
        self.backend = backend.name
        if bundle.info.generation:
            # One session of an engine does the work of all the instances.
            threads = max(threads, min(threads * self.instances, cores))
        self.threads = threads
        self.variant = bundle.info.variant
        self.inputs = bundle.info.inputs
        self.outputs = bundle.info.outputs
        self._conformed = InputValidator(bundle.info)
        self._components: dict[str, Model] = {}
        self._loading, self._is_served = threading.Lock(), is_served
        self._on_one_thread: Model | None = None
        opener = open_checked if is_served or runs_here(backend) else RemoteSession
        settings = Settings(threads, is_served=is_served, cores=cores)
        open_session = partial(opener, bundle, backend, settings)
        # How many calls `side_by_side` can run at once.
        self.parallel_calls = 1
        self._session: Session | None
        if bundle.info.generation:
            self._session = open_session()
        elif cores > 1 and shares_one_session(backend):
            self.parallel_calls = cores if bundle.size_bytes < _MAX_COPY_BYTES else 1
            self._session = open_session()
        elif (sessions := min(self.instances, cores // threads)) > 1:
            self.parallel_calls, self._session = sessions, SessionPool(open_session, sessions)
        else:
            self._session = open_session()

    def infer(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Run one batch. Inputs and outputs have the source model's names."""
        outputs = self._infer(inputs)
        outputs.pop(STAGE_OUTPUT, None)
        return outputs

    def _infer(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        session = self._session
        if session is None:
            raise InputError("The model is closed.", "Load it again.")
        try:
            return session.infer(self._conformed(inputs))
        except Exception as error:
            blame_the_model(f"run {self.bundle.info.name}", error)

    def predict(self, task: Task, runner: BatchRunner, examples: Examples) -> list[Prediction]:
        """Call `task.predict`. For an engine, that runs in the process which has the engine."""
        if not self.bundle.info.generation:
            return task.predict(runner, examples)
        if self._session is None:
            raise InputError("The model is closed.", "Load it again.")
        if isinstance(self._session, RemoteSession):
            return self._session.predict(runner, examples)
        with blaming_the_model(f"run {self.bundle.info.name}"):
            return task.predict(runner, examples)

    @property
    def task_session(self) -> "TaskSession":
        return TaskSession(self)

    def component(self, name: str) -> "Model":
        """Return another of the Bundle's components, which is loaded on first use."""
        with self._loading:
            if name not in self._components:
                part = self.bundle.component(name)
                backend = backend_for_component(part, BACKENDS[self.backend])
                self._components[name] = Model(
                    part, backend, self.threads, is_served=self._is_served
                )
            return self._components[name]

    def side_by_side(self) -> "Model":
        """Return the model for parallel calls. One with a single thread is loaded on first use."""
        if self.threads == 1 or self._session is None or isinstance(self._session, SessionPool):
            return self
        with self._loading:
            if self._on_one_thread is None:
                self._on_one_thread = Model(self.bundle, BACKENDS[self.backend], 1)
            return self._on_one_thread

    def close(self) -> None:
        """Free the model's memory, and its worker if it has one."""
        while self._components:
            self._components.popitem()[1].close()
        if isinstance(self._session, RemoteSession | SessionPool):
            self._session.close()
        self._session = self._on_one_thread = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.bundle.info.name} {self.variant} on {self.backend}>"


class TaskSession:
    """A model as a task calls it. A cascade's outputs then say which stage answered each row."""

    def __init__(self, model: Model) -> None:
        self._session: Any = model._session
        self.infer = model._infer
        self.engine: Any = self._session
        self.component = getattr(self._session, "component", model.component)

    def infer_by_last_stage(self, inputs: Tensors) -> Tensors:
        """Run a cascade that is loaded in this process, and let no stage answer early."""
        return dict(self._session.infer(inputs, may_answer_early=False))


def runs_here(backend: Backend) -> bool:
    """Return whether this process has the backend's build, and the settings that it needs."""
    needed = variables(backend.build, detect()) if backend.is_set_at_import else {}
    return environments.running(backend.build) is not None and needed.items() <= os.environ.items()


def shares_one_session(backend: Backend) -> bool:
    """Return whether this process's threads can run their calls at once in a single session."""
    return backend.is_reentrant and runs_here(backend)


@using_home()
def load(
    model: ModelName,
    *,
    variant: str | None = None,
    backend: str | None = None,
    threads: int | None = None,
    **other_options: Any,
) -> Model:
    """Load any MODEL: a Bundle in its own variant and anything else in float, unless asked.

    A tuned Bundle brings its backend and its threads.
    """
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise InputError(f"A model cannot run on {threads!r} threads.", "Use 1 or more.")
    recipe = recipes_from(other_options, [variant], machine := detect())[variant]
    origin = resolve(ModelSpec(model=model, **other_options))
    bundle, runtime = prepare_with_backend(origin, recipe, backend)
    tuned, allowed = tuned_settings(bundle.info, machine), threads_allowed(machine)
    usual = min(tuned.threads if tuned else allowed, allowed)
    return Model(bundle, runtime, threads or usual, tuned, cores=threads or allowed)


def threads_allowed(machine: Machine) -> int:
    """Return the most threads to use. `toolkit exec --cpus` passes its limit in a variable."""
    named, fitted = os.environ.get("TOOLKIT_THREADS", ""), default_threads(machine)
    return min(int(named), fitted) if named.isdecimal() and int(named) else fitted
