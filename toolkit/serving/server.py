"""`toolkit.Server`: the server on a thread of its own, with or without its ports."""

import asyncio
import json
import shlex
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import copy_context
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from toolkit import progress
from toolkit.backends import backend_named
from toolkit.benchmark.choices import Names, as_list, split_names
from toolkit.builds.environments import in_image
from toolkit.errors import InputError
from toolkit.files import using_home
from toolkit.hardware import detect
from toolkit.inference.model import prepared
from toolkit.models.resolve import ModelName, ModelOptions, resolve
from toolkit.models.variants import VariantOptions
from toolkit.serving.api.ports import GRPC_PORT, HTTP_PORT, MAX_BODY_BYTES, Access, Ports
from toolkit.serving.catalog import Catalog
from toolkit.serving.plans import Sizing, checked_name, names_for, plan_for
from toolkit.serving.refusals import Unavailable
from toolkit.serving.repository import Repository
from toolkit.serving.served import Plan

_Result = TypeVar("_Result")


class Server:
    """Making one returns when its models are ready. Threads may share it.

    `name`, `variant` and `backend` have one value for all the models, or one for each.
    """

    def __init__(
        self,
        models: ModelName | Sequence[ModelName] = (),
        *,
        name: Names = None,
        variant: Names = None,
        backend: Names = None,
        repository: str | Path | None = None,
        preload: bool = True,
        host: str | None = None,
        http_port: int | None = HTTP_PORT,
        grpc_port: int | None = GRPC_PORT,
        api_key: str | None = None,
        tls_cert: str | Path | None = None,
        tls_key: str | Path | None = None,
        allow_load: bool = False,
        max_body: int = MAX_BODY_BYTES,
        threads: int | None = None,
        instances: int | Literal["auto"] | None = None,
        max_batch: int | None = None,
        max_queue: int = Sizing.max_queue,
        timeout: float = Sizing.timeout,
        **other_options: Any,
    ) -> None:
        host = ("0.0.0.0" if in_image() else "127.0.0.1") if host is None else host
        self._access = Access(
            host, http_port, grpc_port, api_key, tls_cert, tls_key, allow_load, max_body
        )
        sizing = Sizing(threads, instances, max_batch, max_queue, timeout)
        given = as_list(models), split_names(name), split_names(variant), split_names(backend)
        making = VariantOptions.taken_from(other_options, given[2], detect())
        described = ModelOptions(**other_options)
        folder = _repository(repository, given, described, allow_load)
        self._catalog, self._ports = Catalog(folder, sizing), Ports(self._access)
        self._loop, self._is_closed = asyncio.new_event_loop(), False
        with ExitStack() as self._resources:
            self._resources.enter_context(using_home())
            thread = threading.Thread(
                target=copy_context().run, args=(self._loop.run_forever,), daemon=True
            )
            thread.start()
            self._resources.callback(self._end, thread)
            # The ports come first: one that is taken should not cost a model's export to find.
            self._call(self._ports.open(self._catalog, timeout)).result()
            plans = _plans(*given, described, making, sizing) if given[0] else []
            self._call(self._catalog.start(plans, preload)).result()
            if not self.models and not allow_load and self._access.is_listening:
                raise InputError(
                    f"No model in {repository} can be served.",
                    "Each is NAME/1/FILE, or a Bundle's folder.",
                )
            self._resources = self._resources.pop_all()

    @property
    def url(self) -> str | None:
        return self._ports.url

    @property
    def grpc_address(self) -> str | None:
        return self._ports.grpc_address

    @property
    def models(self) -> list[str]:
        return self._catalog.names

    def submit(
        self, name: str, inputs: Mapping[str, ArrayLike]
    ) -> "Future[dict[str, NDArray[Any]]]":
        """Queue one request of tensors, which are copied. Any refusal is the future's error."""
        copies = {key: np.array(value) for key, value in inputs.items()}
        return self._call(_awaited(lambda: self._catalog.find(name).infer(copies)))

    def predict(self, name: str, instances: Sequence[Any], **options: Any) -> "Future[list[Any]]":
        """The same for texts, photos or rows, through the model's pipeline."""
        listed = [instances] if isinstance(instances, str | bytes | Path) else list(instances)
        from toolkit.serving.api.predictions import unused_in

        def queued() -> "asyncio.Future[Any]":
            served = self._catalog.find(name)
            for warning in unused_in(served, listed):
                progress.warn(warning)
            return served.predict(listed, options)

        return self._call(_awaited(queued))

    def load(self, name: str) -> None:
        """From the repository."""
        self._call(self._catalog.load(name)).result()

    def unload(self, name: str) -> None:
        self._call(self._catalog.unload(name)).result()

    def close(self) -> None:
        """Finish what was accepted, and end the workers."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def announcement(self) -> str:
        """One line, with a command that works."""
        from toolkit.serving.api.predictions import example

        access, served = self._access, next(iter(self._catalog), None)
        where = filter(None, [self.url, self.grpc_address and f"gRPC {self.grpc_address}"])
        line = f"Serving {', '.join(self.models) or 'no model yet'} on {' and '.join(where)}."
        if self.url is None:
            return line
        words = ["curl", *(["--insecure"] if access.tls_cert else [])]
        if served and (body := example(served)):
            words += [f"{self.url}/v1/models/{served.plan.name}:predict", "-d", json.dumps(body)]
        else:
            words.append(f"{self.url}/v2/models" + (f"/{served.plan.name}" if served else ""))
        key = ' -H "Authorization: Bearer $TOOLKIT_API_KEY"' * bool(access.api_key)
        return f"{line} Try: {shlex.join(words)}{key}"

    def _call(self, work: Coroutine[Any, Any, _Result]) -> "Future[_Result]":
        if self._is_closed:
            work.close()
            raise Unavailable("The server is closed.", "Start another.")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _end(self, thread: threading.Thread) -> None:
        async def finish() -> None:
            await self._ports.close()
            await self._catalog.stop()
            await asyncio.sleep(0.01)
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        finishing, self._is_closed = self._call(finish()), True
        finishing.result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        thread.join()
        self._loop.close()


async def _awaited(start: Callable[[], "asyncio.Future[Any]"]) -> Any:
    return await start()


def _repository(
    folder: str | Path | None,
    given: tuple[list[Any], ...],
    described: ModelOptions,
    allow_load: bool,
) -> Repository | None:
    models, names, variants, backends = given
    if folder is None:
        if not models or allow_load:
            raise InputError(
                "--allow-load needs a repository." if models else "There is nothing to serve.",
                "Give --repository DIR." if models else "Give a MODEL, or --repository DIR.",
            )
        return None
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder.", "Give --repository a folder of models.")
    if not models and (names or variants):
        raise InputError(
            "--name and --variant are for a MODEL.", "A repository's models are served as they are."
        )
    backend = backend_named(backends[0]).name if len(backends) == 1 else None
    return Repository(Path(folder).absolute(), described.trust_pickle, backend)


def _plans(
    models: list[Any],
    names: list[str],
    variants: list[str],
    backends: list[str],
    described: ModelOptions,
    making: VariantOptions,
    sizing: Sizing,
) -> list[Plan]:
    count = max(map(len, (models, names, variants, backends)))
    if any(len(own) not in (0, 1, count) for own in (models, variants, backends)) or len(
        names
    ) not in (0, count):
        raise InputError(
            "The lists of models, names, variants and backends differ in length.",
            "Give one variant or backend for all, or one for each; and a name for each.",
        )
    names = list(map(checked_name, names))
    origins = islice(cycle([resolve(model, described) for model in models]), count)
    each = zip(origins, cycle([*variants] or [None]), cycle([*backends] or [None]), strict=False)
    chosen = [prepared(origin, variant, backend, making) for origin, variant, backend in each]
    names = names or names_for([(b.info.name, b.info.variant, own.name) for b, own in chosen])
    if len(set(names)) < count:
        raise InputError(
            f"Two models would share a name: {', '.join(names)}.", "Give each a --name."
        )
    return [plan_for(name, "1", *own, sizing, {}) for name, own in zip(names, chosen, strict=True)]
