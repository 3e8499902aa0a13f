"""The models that a server has, by name and version, and the loading and unloading of them."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial

from toolkit import progress
from toolkit.errors import InputError, ToolkitError, unexpected
from toolkit.serving.errors import Forbidden, NotFound, Unavailable
from toolkit.serving.plans import Plan
from toolkit.serving.repository import Repository
from toolkit.serving.served_model import ServedModel


class Catalog:
    def __init__(self, repository: Repository | None) -> None:
        self._repository = repository
        self._models: dict[str, dict[str, ServedModel]] = {}
        # Models that were named at start-up cannot be loaded again or unloaded.
        self._permanent: set[str] = set()
        self._load_errors: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._is_running = False

    async def start(self, plans: Sequence[Plan], preload: bool) -> None:
        """Start the models. A planned one that fails is an error; a repository's is a warning."""
        self._permanent = {plan.name for plan in plans}
        for plan in plans:
            model = ServedModel(plan)
            await model.start()
            self._models[plan.name] = {plan.version: model}
        for name in self._repository.entries() if self._repository and preload else ():
            try:
                await self.load(name)
            except ToolkitError as error:
                progress.warn(f"{name} is not served. {error}")
        self._is_running = True

    async def stop(self) -> None:
        self._is_running = False
        await _stop_all(self)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter([model for versions in self._models.values() for model in versions.values()])

    @property
    def is_ready(self) -> bool:
        return self._is_running and all(model.is_ready for model in self)

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def versions(self, name: str) -> list[str]:
        return list(self._models.get(name, ()))

    def find(self, name: str, version: str | None = None) -> ServedModel:
        """Return a version of a model, by default its latest."""
        if (versions := self._models.get(name)) is None:
            if not self._is_running:
                raise Unavailable("The server is starting or stopping.", "Try again later.")
            message = f"No model named {name[:200]!r} is served."
            if name in self._load_errors:
                message += f" It is not loaded: {self._load_errors[name]}"
            raise NotFound(message, f"These are: {', '.join(self.names[:20]) or 'none'}.")
        if version and version not in versions:
            raise NotFound(
                f"{name} has no version {version[:40]!r}.", f"It has {', '.join(versions)}."
            )
        return versions[version] if version else next(reversed(versions.values()))

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        """List the state of each version that is served or in the repository."""
        entries = self._repository.entries() if self._repository else {}
        states = {
            (name, version): ("UNAVAILABLE", self._load_errors.get(name, "unloaded"))
            for name, versions in entries.items()
            for version in versions
        }
        for model in self:
            key = model.name, model.plan.version
            states[key] = ("READY", "") if model.is_ready else ("LOADING", "restarting")
        return [
            {"name": name, "version": version, "state": state, "reason": reason}
            for (name, version), (state, reason) in states.items()
            if state == "READY" or not only_ready
        ]

    async def load(self, name: str) -> None:
        """Load every version of a model. Any old ones are served until the new ones are ready."""
        async with self._lock:
            repository = self._repository_of(name)
            versions, loaded = repository.versions(name), {}
            try:
                for version, path in versions.items():
                    plan = await _in_daemon_thread(partial(repository.plan, name, version, path))
                    model = ServedModel(plan)
                    await model.start()
                    loaded[version] = model
            except BaseException as error:
                await _stop_all(loaded.values())
                if not isinstance(error, Exception):
                    raise
                known = unexpected(error)
                self._load_errors[name] = known.message
                raise known from error
            self._load_errors.pop(name, None)
            old, self._models[name] = self._models.get(name, {}), loaded
            await _stop_all(old.values())

    async def unload(self, name: str) -> None:
        async with self._lock:
            repository = self._repository_of(name)
            if name not in self._models:
                repository.versions(name)  # This raises if the name is unknown there too.
            await _stop_all(self._models.pop(name, {}).values())

    def _repository_of(self, name: str) -> Repository:
        if name in self._permanent:
            raise Forbidden(f"{name} was given at the start, and is not the repository's.")
        if self._repository is None:
            raise InputError("The server has no repository.", "Start it with --repository DIR.")
        return self._repository


async def _stop_all(models: Iterable[ServedModel]) -> None:
    await asyncio.gather(*(model.stop() for model in models))


async def _in_daemon_thread(work: Callable[[], Plan]) -> Plan:
    """Run work that may take minutes. `asyncio.to_thread` would keep Python from exiting."""
    future: Future[Plan] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)
