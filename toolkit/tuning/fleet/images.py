"""The images that `tune --kube` pushes: one that describes a node, and one with the candidates."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from toolkit.backends import BACKENDS
from toolkit.benchmark.workload import read_calls, rewrite_calls
from toolkit.bundle import Bundle, seal
from toolkit.deploy.contents import Alternative, ImageModel, ImageSpec, refusal
from toolkit.deploy.image import build_image, push_image, tag_image
from toolkit.deploy.packages import needed_by, settled
from toolkit.deploy.references import checked_reference, name_and_tag
from toolkit.execution.engine import connect
from toolkit.hardware import Machine
from toolkit.tasks import task_of
from toolkit.tuning.fleet.finalists import Finalist
from toolkit.tuning.fleet.node import INPUTS_FOLDER, PlannedCandidate
from toolkit.tuning.run import TuningRun
from toolkit.tuning.timing import larger_batches, write_inputs


def pushed(spec: ImageSpec, reference: str) -> str:
    """Build an image and push it to the repository of `reference`. Return its own reference.

    Its tag comes from its content, so it replaces no image, and no node has an older one cached.
    """
    repository, _ = name_and_tag(reference)
    with connect() as engine:
        image = build_image(engine, spec)
        tag = f"tune-{str(image.id).rpartition(':')[2][:16]}"
        tag_image(engine, image, name := checked_reference(f"{repository}:{tag}", "--image"))
        push_image(engine, name)
    return name


def plain_image(arch: str, base_image: str) -> ImageSpec:
    """Describe an image that starts on any CPU of an architecture that ONNX Runtime supports."""
    backend = BACKENDS["onnxruntime"]
    features = backend.build.x86_needs if arch == "x86_64" else ()
    return ImageSpec.bare(backend, [Machine(arch=arch, features=features)], base_image)


def with_inputs(run: TuningRun, finalists: Sequence[Finalist], folder: Path) -> Bundle:
    """Write a copy of the original model's Bundle that also holds all the inputs to time on."""
    base, workload = finalists[0].trial.bundle, run.workload()
    assert base
    base.copy_files(folder)
    (inputs := folder / INPUTS_FOLDER).mkdir()
    copies: dict[Path, Path] = {}

    def copied(file: Path) -> Path:
        if file not in copies:
            is_plain = file.suffix.isascii() and file.suffix[1:].isalnum()
            copies[file] = Path(f"file-{len(copies)}{file.suffix if is_plain else ''}")
            shutil.copyfile(file, inputs / copies[file])
        return copies[file]

    processor = task_of(base).processor
    for batch in (base.info.fixed_batch or 1, *larger_batches(base, workload, run.goal)):
        for trial in (own.trial for own in finalists):
            own = replace(workload, stages=trial.stages)
            write_inputs(inputs, own, base, batch, trial.cascade)
    for written in filter(Path.is_dir, list(inputs.iterdir())):
        if calls := read_calls(written):
            rewrite_calls(written, [processor.with_paths(call, copied) for call in calls])
    return seal(folder, base.info)


def candidates_image(
    finalists: Sequence[Finalist], original: Bundle, cpus: Sequence[Machine], base_image: str
) -> tuple[ImageSpec, dict[Machine, tuple[PlannedCandidate, ...]]]:
    """Describe the image for CPUs of one architecture, and list the candidates that each can run.

    `original` stands for the Bundle of the first finalist.
    """
    numbers, alternatives = [], []
    for number, finalist in enumerate(finalists):
        bundle = finalist.trial.bundle if number else original
        assert bundle
        for backend in finalist.trials:
            if suited := tuple(cpu for cpu in cpus if not refusal(backend, bundle, cpu)):
                numbers.append(number)
                alternatives.append(Alternative(bundle, backend, suited))
    model = ImageModel(tuple(alternatives))
    needed = [own for a in alternatives for own in needed_by(model.name, a.bundle, a.backend)]
    spec = ImageSpec(tuple(cpus), base_image, (model,), packages=settled(needed))
    folders = [spec.bundle_folder(model, own) for own in spec.choices_of(model).choices]

    def runnable_on(cpu: Machine) -> tuple[PlannedCandidate, ...]:
        planned: dict[int, PlannedCandidate] = {}
        for number, own, folder in zip(numbers, alternatives, folders, strict=True):
            if cpu in own.targets:
                cascade = finalists[number].trial.cascade
                known = planned.get(number, PlannedCandidate(number, folder, (), cascade))
                planned[number] = replace(known, backends=(*known.backends, own.backend.name))
        return tuple(planned.values())

    return spec, {cpu: runnable_on(cpu) for cpu in cpus}
