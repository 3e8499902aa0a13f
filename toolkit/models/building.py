"""Float Bundles -> changed ones, each made by a job and kept in the store."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from toolkit.backends import BACKENDS
from toolkit.bundle import Bundle, Target, seal, variant_that_is
from toolkit.execution.ready import run_job
from toolkit.files import home, locked, value_digest, write_atomically
from toolkit.hardware import Machine
from toolkit.hardware.features import Use, flags_for
from toolkit.models.sources.manifests import RangesFile, entry_for
from toolkit.models.store import making_models, stored
from toolkit.models.stored_variants import calibration_samples, record_calibration

if TYPE_CHECKING:
    from toolkit.compression.calibration.samples import Calibration
    from toolkit.compression.pruning.plan import PruningAnalysis

# The int8 recipes. Only the first can do without data.
RECIPES = ("plain", "fitted", "static")
BF16_FEATURES = flags_for(Use.BF16)

_RUNTIME = BACKENDS["onnxruntime"]


def has_bf16(machine: Machine) -> bool:
    return any(flag in machine for flag in BF16_FEATURES)


def shipped_ranges(bundle: Bundle) -> RangesFile | None:
    source = bundle.info.source
    entry = entry_for(source.name, source.revision) if source.revision else None
    return entry.read_ranges() if entry else None


def as_bf16(bundle: Bundle, machine: Machine) -> Bundle:
    """The same file: the runtime rounds the weights as it loads them."""
    target = Target(name=machine.name, any_features=BF16_FEATURES)

    def make(folder: Path) -> Bundle:
        bundle.copy_files(folder)
        return seal(folder, bundle.changed_to("bf16").model_copy(update={"target": target}))

    return stored(f"{bundle.info.name} bf16", ["bf16", bundle.checksum, machine.name], make)


def plain_int8(
    bundle: Bundle,
    target: Target,
    calibration: "Calibration | None",
    max_drop: float | None = None,
) -> Bundle:
    """With `calibration`, the Bundle has been checked, and says whether it passed."""
    with making_models():
        from toolkit.compression import techniques

    name, file = bundle.info.name, None if calibration else shipped_ranges(bundle)
    shipped = techniques.MeasuredRanges(file.data, file.ranges) if file else None
    data = [calibration.digest(bundle), max_drop] if calibration else shipped and shipped.ranges

    def make(folder: Path) -> Bundle:
        title = f"Quantizing {name} for {target.name}"
        settings = techniques.QuantizeSettings(target, "plain", max_drop, shipped)
        return run_job(title, _RUNTIME, techniques.quantize, bundle, folder, settings, calibration)

    recipe = ["int8", techniques.RECIPE_VERSION, bundle.checksum, target.model_dump(), data]
    return _on_record(stored(f"{name} int8", recipe, make), bundle, calibration)


def fitted(
    bundle: Bundle,
    calibration: "Calibration",
    ratio: float,
    target: Target | None,
    static: bool,
    max_drop: float | None = None,
) -> Bundle:
    """Without `ratio` of its compute, and in int8 with its self-check if there is a `target`."""
    with making_models():
        from toolkit.compression import techniques

    label = f"{bundle.info.name} {variant_that_is(pruned=ratio, int8=target)}"
    inputs = _inputs(bundle, calibration)

    def make(folder: Path) -> Bundle:
        cuts = surveyed(bundle, calibration, inputs).cuts(ratio) if ratio else {}
        title = f"Making {label}" + f", {ratio:.0%} smaller" * bool(ratio)
        int8 = None
        if target:
            int8 = techniques.QuantizeSettings(target, "static" if static else "fitted", max_drop)
        if int8 and not ratio:
            return run_job(title, _RUNTIME, techniques.quantize, bundle, folder, int8, calibration)
        settings = techniques.PruneSettings(cuts, int8)
        return run_job(title, _RUNTIME, techniques.prune, bundle, folder, settings, calibration)

    changes = [ratio, target and target.model_dump(), static, max_drop]
    return _on_record(stored(label, ["fit", *inputs, *changes], make), bundle, calibration)


def thinned(bundle: Bundle, base: Bundle, ratio: float) -> Bundle:
    """Without `ratio` of its compute, by its positions. It is `base`, or was made from that."""
    with making_models():
        from toolkit.compression import techniques

    label = f"{bundle.info.name} {variant_that_is(pruned=True, int8=bundle.info.quantization)}"

    def make(folder: Path) -> Bundle:
        title = f"Pruning {ratio:.0%} of {bundle.info.name} by its positions"
        settings = techniques.PositionSettings(ratio, base.model_path)
        return run_job(title, _RUNTIME, techniques.reduce_positions, bundle, folder, settings)

    made = stored(label, ["thin", techniques.RECIPE_VERSION, bundle.checksum, ratio], make)
    return _on_record(made, bundle, None)


def _on_record(made: Bundle, source: Bundle, calibration: "Calibration | None") -> Bundle:
    """Record the samples that went into `made`, so that `tune` confirms it on others."""
    if (earlier := calibration_samples(source)) is not None:
        own = calibration.sample_digests(source) if calibration else []
        record_calibration(made, [*earlier, *own])
    return made


def surveyed(
    bundle: Bundle, calibration: "Calibration", inputs: list[object] | None = None
) -> "PruningAnalysis":
    with making_models():
        from toolkit.compression import techniques
        from toolkit.compression.pruning.plan import PruningAnalysis

    key = value_digest(inputs or _inputs(bundle, calibration))[:32]
    file, name = home() / "surveys" / f"{key}.json", bundle.info.name
    with locked(f"survey-{key}", f"surveying {name}"):
        with suppress(OSError, ValidationError):
            return PruningAnalysis.model_validate_json(file.read_bytes())
        found = run_job(
            f"Finding what {name} can spare",
            _RUNTIME,
            techniques.analyze_pruning,
            bundle,
            calibration,
        )
        write_atomically(file, found.model_dump_json())
    return found


def _inputs(bundle: Bundle, calibration: "Calibration") -> list[object]:
    from toolkit.compression.techniques import RECIPE_VERSION

    return [RECIPE_VERSION, bundle.checksum, calibration.digest(bundle), calibration.effort]
