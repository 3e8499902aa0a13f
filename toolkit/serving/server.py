"""`toolkit.Server`, which runs the server's event loop on a thread of its own."""

import asyncio
import json
import shlex
import threading
from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import copy_context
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
from toolkit.models.recipes import recipes_from
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.serving.api.ports import (
    GRPC_PORT,
    HTTP_PORT,
    MAX_BODY_BYTES,
    Ports,
    PortSettings,
    every_interface,
)
from toolkit.serving.catalog import Catalog
from toolkit.serving.errors import Unavailable
from toolkit.serving.plans import ModelList, Sizing, plan_models
from toolkit.serving.repository import Repository

_Result = TypeVar("_Result")


class Server:
    """A running inference server. The constructor returns when the models are ready.

    `name` has one value for each model. `variant` and `backend` have that, or one for all the
    models. A port of None is turned off. Threads may share a server.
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
        audit: float = 0.0,
        divide_cores: bool | None = None,
        **other_options: Any,
    ) -> None:
        if host is None:
            host = every_interface() if in_image() else "127.0.0.1"
        self._settings = PortSettings(
            host.removeprefix("[").removesuffix("]"),
            http_port,
            grpc_port,
            api_key,
            tls_cert,
            tls_key,
            allow_load,
            max_body,
        )
        is_divided = in_image() if divide_cores is None else divide_cores
        sizing = Sizing(threads, instances, max_batch, max_queue, timeout, audit, is_divided)
        variants = split_names(variant)
        given = ModelList(
            as_list(models),
            split_names(name),
            variants,
            split_names(backend),
            recipes=recipes_from(other_options, variants, detect()),
            spec=ModelSpec(model=None, **other_options),
        )
        self._catalog = Catalog(_open_repository(repository, given, sizing, allow_load))
        self._ports = Ports(self._settings)
        self._loop, self._is_closed = asyncio.new_event_loop(), False
        with ExitStack() as stack:
            stack.enter_context(using_home())
            thread = threading.Thread(
                target=copy_context().run, args=(self._loop.run_forever,), daemon=True
            )
            thread.start()
            stack.callback(self._shut_down, thread)
            # The ports open first, so that one in use is reported before a long export.
            self._schedule(self._ports.open(self._catalog, timeout)).result()
            self._schedule(self._catalog.start(plan_models(given, sizing), preload)).result()
            if not self.models and not allow_load and self._settings.has_ports:
                raise InputError(
                    f"No model in {repository} can be served.",
                    "Each is NAME/1/FILE, or a Bundle's folder.",
                )
            self._resources = stack.pop_all()

    @property
    def url(self) -> str | None:
        return self._ports.url

    @property
    def grpc_address(self) -> str | None:
        return self._ports.grpc_address

    @property
    def models(self) -> list[str]:
        return self._catalog.names

    def submit(self, name: str, inputs: Mapping[str, ArrayLike]) -> Future[dict[str, NDArray[Any]]]:
        """Queue a copy of the input tensors. If it is refused, the future has the error."""
        copies = {key: np.array(value) for key, value in inputs.items()}

        async def infer() -> Any:
            return await self._catalog.find(name).infer(copies)

        return self._schedule(infer())

    def predict(self, name: str, instances: Sequence[Any], **options: Any) -> Future[list[Any]]:
        """Queue texts, images or rows for the model's pipeline, with the task's options."""
        from toolkit.serving.api.unused_keys import instance_warnings

        items = [instances] if isinstance(instances, str | bytes | Path) else list(instances)

        async def predict() -> Any:
            model = self._catalog.find(name)
            for warning in instance_warnings(model, items):
                progress.warn(warning)
            return await model.predict(items, options)

        return self._schedule(predict())

    def load(self, name: str) -> None:
        """Load a model from the repository, or load it again."""
        self._schedule(self._catalog.load(name)).result()

    def unload(self, name: str) -> None:
        self._schedule(self._catalog.unload(name)).result()

    def close(self) -> None:
        """Finish the requests that were accepted, and end the workers."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def announcement(self) -> str:
        """Return one line that says what is served where, with a curl command to try."""
        addresses = filter(None, [self.url, self.grpc_address and f"gRPC {self.grpc_address}"])
        line = f"Serving {', '.join(self.models) or 'no model yet'} on {' and '.join(addresses)}."
        if self.url is None:
            return line
        command = ["curl", "--insecure"] if self._settings.tls_cert else ["curl"]
        model = next(iter(self._catalog), None)
        if model and (body := model.task.example_request()):
            command += [f"{self.url}/v1/models/{model.name}:predict", "-d", json.dumps(body)]
        else:
            command.append(f"{self.url}/v2/models" + (f"/{model.name}" if model else ""))
        header = ' -H "Authorization: Bearer $TOOLKIT_API_KEY"' if self._settings.api_key else ""
        return f"{line} Try: {shlex.join(command)}{header}"

    def _schedule(self, work: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        if self._is_closed:
            work.close()
            raise Unavailable("The server is closed.", "Start another.")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _shut_down(self, thread: threading.Thread) -> None:
        async def drain() -> None:
            await self._ports.close()
            await self._catalog.stop()
            # Let the last answers reach their futures before the remaining tasks are cancelled.
            await asyncio.sleep(0.01)
            remaining = asyncio.all_tasks() - {asyncio.current_task()}
            for task in remaining:
                task.cancel()
            await asyncio.gather(*remaining, return_exceptions=True)

        draining = self._schedule(drain())
        self._is_closed = True
        draining.result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        thread.join()
        self._loop.close()


def _open_repository(
    folder: str | Path | None, given: ModelList, sizing: Sizing, allow_load: bool
) -> Repository | None:
    if folder is None:
        if not given.models:
            raise InputError("There is nothing to serve.", "Give a MODEL, or --repository DIR.")
        if allow_load:
            raise InputError("--allow-load needs a repository.", "Give --repository DIR.")
        return None
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder.", "Give --repository a folder of models.")
    if not given.models and (given.names or given.variants):
        raise InputError(
            "--name and --variant are for a MODEL.", "A repository's models are served as they are."
        )
    backend = backend_named(given.backends[0]) if len(given.backends) == 1 else None
    return Repository(
        Path(folder).absolute(), sizing, given.spec.trust_pickle, given.spec.trust_code, backend
    )
