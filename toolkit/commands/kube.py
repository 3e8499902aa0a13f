"""`toolkit kube`, which sizes a Deployment by a Bundle's tuned layout and its measured memory."""

from typing import Any

from toolkit.backends import Backend
from toolkit.benchmark.rounds import Candidate, measure
from toolkit.benchmark.timing import is_token_input
from toolkit.bundle import Bundle
from toolkit.deploy.contents import Alternative
from toolkit.deploy.executors import ProcessExecutor
from toolkit.deploy.kubernetes import Deployment, PodSize, render_manifests
from toolkit.deploy.planning import ImageOptions, Models, image_specs
from toolkit.deploy.references import checked_reference
from toolkit.errors import InputError, ToolkitError
from toolkit.execution.limits import Limits
from toolkit.files import using_home
from toolkit.hardware import Layout

DEFAULT_CPUS = 2

_MEASURED_BATCH = 8


@using_home()
def kube(
    model: Models,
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
    specs = image_specs(ImageOptions.from_arguments(model, options))
    if not (count := len(specs[0].models)):
        raise InputError("No MODEL was given.", "Name those that the image was built from.")
    # A pod must have room for whichever alternative of each model its node gets.
    share = cpus and max(cpus // count, 1)
    sizes = [
        [_pod_size(own, share) for spec in specs for own in spec.models[index].alternatives]
        for index in range(count)
    ]
    return render_manifests(deployment, specs, sizes)


def _pod_size(alternative: Alternative, cpus: int | None) -> PodSize:
    if tuning := alternative.bundle.info.tuning:
        threads = min(tuning.threads, cpus or tuning.threads)
        instances = cpus // threads if cpus else tuning.instances
    else:
        threads, instances = cpus or DEFAULT_CPUS, 1
    return PodSize(instances, threads, *_worker_memory(alternative.bundle, alternative.backend))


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
