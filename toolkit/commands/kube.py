"""`toolkit kube`, which sizes a Deployment by a Bundle's tuned layout and its measured memory."""

from typing import Any

from toolkit.backends import Backend
from toolkit.benchmark.rounds import Candidate, measure
from toolkit.benchmark.timing import is_token_input
from toolkit.bundle import Bundle
from toolkit.commands.build import ImageOptions, image_spec
from toolkit.deploy.executors import ProcessExecutor
from toolkit.deploy.kubernetes import Deployment, PodSize, render_manifests
from toolkit.deploy.references import checked_reference
from toolkit.errors import ToolkitError
from toolkit.execution.limits import Limits
from toolkit.files import using_home
from toolkit.hardware import Layout
from toolkit.models.spec import ModelName

DEFAULT_CPUS = 2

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
    **options: Any,
) -> str:
    """Return the YAML that serves `model` from `image`, which was built with the same options."""
    reference = checked_reference(image, "--image")
    deployment = Deployment(reference, replicas, max_replicas, name, namespace, cpus)
    spec = image_spec(ImageOptions.from_arguments(model, options))
    assert spec.bundle
    if tuning := spec.bundle.info.tuning:
        threads = min(tuning.threads, cpus or tuning.threads)
        instances = cpus // threads if cpus else tuning.instances
    else:
        threads, instances = cpus or DEFAULT_CPUS, 1
    worker_bytes, method = _worker_memory(spec.bundle, spec.backend)
    return render_manifests(deployment, spec, PodSize(instances, threads, worker_bytes, method))


def _worker_memory(bundle: Bundle, backend: Backend) -> tuple[int, str]:
    """Return a worker's peak bytes on a full batch of the longest inputs, and how it was found."""
    info = bundle.info
    batch = info.fixed_batch or max(info.tuning.batch if info.tuning else 0, _MEASURED_BATCH)
    takes_any_length = is_token_input(info.main_input) and not info.main_input.fixed(1)
    length = info.max_length if takes_any_length else None
    try:
        launcher = ProcessExecutor(Limits()).launcher(backend)
        candidate = Candidate(info.name, bundle, backend, launcher, Layout(1, 1), batch, length)
        (measurement,) = measure([candidate], 0.01, 120)
        if measurement.error:
            raise measurement.error
    except ToolkitError as error:
        estimate = 4 * bundle.size_bytes + (512 << 20)
        return estimate, f"estimated, as it does not run here: {error.message.rstrip('.')}"
    return measurement.peak_rss_bytes, f"measured at batch {batch}"
