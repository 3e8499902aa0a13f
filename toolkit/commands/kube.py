"""`toolkit kube`: a Deployment that is sized by a Bundle's layout and measured memory."""

import math
from typing import Any

from toolkit.backends import Backend
from toolkit.benchmark.rounds import Candidate, measure
from toolkit.benchmark.timing import is_token_input
from toolkit.bundle import Bundle
from toolkit.commands.build import image_spec
from toolkit.deploy.dockerfile import ROOT
from toolkit.deploy.executors import ExecutorOptions, open_executor
from toolkit.deploy.kubernetes import checked_name, node_terms
from toolkit.deploy.references import checked_reference, slug
from toolkit.errors import InputError, ToolkitError
from toolkit.files import using_home
from toolkit.hardware import Layout
from toolkit.models.resolve import ModelName
from toolkit.rendering import bundle_options, render

DEFAULT_CPUS = 2

# The server's own process, with as many bodies of this size as it holds at once.
_MAX_BODY, _FRONT_BYTES = "8m", 300 << 20
_HEADROOM = 1.3
_MEASURED_BATCH = 8


@using_home()
def kube(
    model: ModelName,
    *,
    image: str,
    replicas: int = 1,
    max_replicas: int | None = None,
    name: str | None = None,
    namespace: str | None = None,
    cpus: int | None = None,
    **other_options: Any,
) -> str:
    """The YAML that serves `model` from `image`, which `build` made with the same options."""
    reference = checked_reference(image, "--image")
    for option, value, least in (
        ("--replicas", replicas, 1),
        ("--max-replicas", max_replicas, replicas),
        ("--cpus", cpus, 1),
    ):
        if value is not None and not (isinstance(value, int) and least <= value <= 100_000):
            raise InputError(
                f"{option} cannot be {value!r}.", f"Give a whole number from {least} up."
            )
    names = {
        "--name": name,
        "--namespace": namespace and f"a{namespace}"[namespace[:1].isalpha() :],
    }
    for option, given in names.items():
        if given is not None:
            checked_name(given, option)
    spec = image_spec(model, **other_options)
    assert spec.bundle
    info, tuning = spec.bundle.info, spec.bundle.info.tuning
    threads = min(tuning.threads, cpus or tuning.threads) if tuning else cpus or DEFAULT_CPUS
    instances = (cpus // threads if cpus else tuning.instances) if tuning else 1
    each, how = _worker_bytes(spec.bundle, spec.backend)
    layout = f"--threads={threads}", f"--instances={instances}", f"--max-body={_MAX_BODY}"
    own = slug(info.name)[:57].strip("-")
    return render(
        "serving.yaml",
        summary=f"{info.name} ({info.variant}) on {spec.backend.name} for {spec.target.name}: "
        f"{instances}x{threads} (instances x threads), {each >> 20} MiB each, {how}.",
        name=name or (own if own[:1].isalpha() else f"model-{own}".strip("-")),
        namespace=namespace,
        image=reference,
        args=["toolkit", "serve", f"{ROOT}/model", *bundle_options(info), *layout],
        cpus=cpus or threads * instances,
        memory_mib=64 * math.ceil((_HEADROOM * each * instances + _FRONT_BYTES) / (64 << 20)),
        terms=node_terms(spec),
        replicas=replicas,
        max_replicas=max_replicas,
    )


def _worker_bytes(bundle: Bundle, backend: Backend) -> tuple[int, str]:
    """One worker's peak memory, on a full batch of the longest inputs; and where that is from."""
    info = bundle.info
    batch = info.fixed_batch or max(info.tuning.batch if info.tuning else 0, _MEASURED_BATCH)
    is_free = info.text and is_token_input(info.main_input) and not info.main_input.fixed(1)
    length = info.text.max_length if info.text and is_free else None
    try:
        with open_executor(ExecutorOptions()) as runner:
            candidate = Candidate(
                info.name, bundle, backend, runner.launcher(backend), Layout(1, 1), batch, length
            )
            (measurement,) = measure([candidate], 0.01, 120)
        if measurement.error:
            raise measurement.error
    except ToolkitError as error:
        guess = 4 * bundle.size_bytes + (512 << 20)
        return guess, f"estimated, as it does not run here: {error.message.rstrip('.')}"
    return measurement.peak_rss_bytes, f"measured at batch {batch}"
