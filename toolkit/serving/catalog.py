"""The models that a server has, by name and version, and loading and unloading them."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from typing import TypeVar

from toolkit import progress
from toolkit.errors import InputError, ToolkitError, unexpected
from toolkit.serving.plans import Sizing, plan_for
from toolkit.serving.refusals import Forbidden, NotFound, Unavailable
from toolkit.serving.repository import Repository
from toolkit.serving.served import Plan, Served

_Result = TypeVar("_Result")


class Catalog:
    def __init__(self, repository: Repository | None, sizing: Sizing) -> None:
        self._repository, self._sizing = repository, sizing
        self._models: dict[str, dict[str, Served]] = {}
        self._given: set[str] = set()
        # Why each model of the repository is not served.
        self._reasons: dict[str, str] = {}
        self._changing = asyncio.Lock()
        self._is_open = False

    async def start(self, plans: Sequence[Plan], preload: bool) -> None:
        """A given model that fails ends the start. One of the repository's is only left out."""
        self._given = {plan.name for plan in plans}
        for plan in plans:
            await (served := Served(plan)).start()
            self._models[plan.name] = {plan.version: served}
        for name in self._repository.entries() if self._repository and preload else ():
            try:
                await self.load(name)
            except ToolkitError as error:
                progress.warn(f"{name} is not served. {error}")
        self._is_open = True

    async def stop(self) -> None:
        self._is_open = False
        await asyncio.gather(*(served.stop() for served in self))

    def __iter__(self) -> Iterator[Served]:
        return iter([served for own in self._models.values() for served in own.values()])

    @property
    def is_ready(self) -> bool:
        return self._is_open and all(served.is_ready for served in self)

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def versions(self, name: str) -> list[str]:
        return list(self._models.get(name, ()))

    def find(self, name: str, version: str | None = None) -> Served:
        """With no version, the latest."""
        if (versions := self._models.get(name)) is None:
            if not self._is_open:
                raise Unavailable("The server is starting or stopping.", "Try again later.")
            why = f" It is not loaded: {self._reasons[name]}" if name in self._reasons else ""
            raise NotFound(
                f"No model named {name[:200]!r} is served.{why}",
                f"These are: {', '.join(self.names[:20]) or 'none'}.",
            )
        if version and version not in versions:
            raise NotFound(
                f"{name} has no version {version[:40]!r}.", f"It has {', '.join(versions)}."
            )
        return versions[version] if version else next(reversed(versions.values()))

    def index(self) -> list[dict[str, str]]:
        known = self._repository.entries() if self._repository else {}
        rows = {
            (name, version): {"state": "UNAVAILABLE", "reason": self._reasons.get(name, "unloaded")}
            for name, versions in known.items()
            for version in versions
        }
        for served in self:
            state = (
                {"state": "READY"}
                if served.is_ready
                else {"state": "LOADING", "reason": "restarting"}
            )
            rows[served.plan.name, served.plan.version] = {"reason": "", **state}
        return [{"name": name, "version": version, **own} for (name, version), own in rows.items()]

    async def load(self, name: str) -> None:
        """All its versions, as they are now. Any that are served go on until the new ones are."""
        async with self._changing:
            repository = self._owner_of(name)
            versions, loaded = repository.versions(name), {}
            try:
                for version in versions:

                    def plan(version: str = version) -> Plan:
                        bundle, backend, aliases = repository.prepared(name, versions[version])
                        return plan_for(name, version, bundle, backend, self._sizing, aliases)

                    await (served := Served(await _in_background(plan))).start()
                    loaded[version] = served
            except BaseException as error:
                await asyncio.gather(*(own.stop() for own in loaded.values()))
                if not isinstance(error, Exception):
                    raise
                self._reasons[name] = (known := unexpected(error)).message
                raise known from error
            self._reasons.pop(name, None)
            old, self._models[name] = self._models.get(name, {}), loaded
            await asyncio.gather(*(served.stop() for served in old.values()))

    async def unload(self, name: str) -> None:
        async with self._changing:
            repository = self._owner_of(name)
            if name not in self._models:
                repository.versions(name)
            await asyncio.gather(*(served.stop() for served in self._models.pop(name, {}).values()))

    def _owner_of(self, name: str) -> Repository:
        if name in self._given:
            raise Forbidden(f"{name} was given at the start, and is not the repository's.")
        if self._repository is None:
            raise InputError("The server has no repository.", "Start it with --repository DIR.")
        return self._repository


async def _in_background(work: Callable[[], _Result]) -> _Result:
    """On a thread that holds up no exit, as making a model may take minutes."""
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return await asyncio.wrap_future(future)
