"""`toolkit get`."""

from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import human_size, print_fields, print_json
from toolkit.errors import plural

if TYPE_CHECKING:
    from toolkit.bundle import BundleInfo, SelfCheck
    from toolkit.commands.get import GetResult

_SHOWN_REPAIRS = 6


@click.command("get", cls=Command)
@options.model_argument("words", nargs=-1, required=True, metavar="[model] MODEL")
@click.option(
    "--variant",
    metavar="NAME",
    shell_complete=options.complete_variant,
    help=f"The variant to make: {options.VARIANT_NAMES}. Default: the one that suits the CPU.",
)
@click.option(
    "--format",
    metavar="NAME",
    help="The format: onnx (the default), torch, torchscript, tensorflow, tflite, or the "
    "library of an estimator: sklearn, xgboost, lightgbm or catboost. triton adds the model to "
    "the Triton model repository in --output.",
)
@click.option(
    "--opset",
    type=int,
    metavar="N",
    help="The highest ONNX opset that the model may have, for an older runtime. 21 suits ONNX "
    "Runtime 1.18 to 1.23.",
)
@options.target_option
@options.compression_options
@click.option(
    "--max-drop",
    type=float,
    metavar="POINTS",
    help="How much agreement with the float model int8 may lose on the --calibration samples, "
    "in percentage points.",
)
@click.option(
    "--output",
    metavar="PATH",
    help="Write the Bundle to a folder or a .zip, or write only its model file.",
)
@click.option("--force", is_flag=True, help="Replace --output if it exists.")
@options.model_options
@options.data_options
@options.json_option
def command(words: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Fetch, export, quantize and prune a model.

    The result is a Bundle: a folder with the model and all that is needed to run it. MODEL is a
    name from `toolkit list`, a model's file or folder, a Bundle, or a Hugging Face folder or id.
    """
    names = words[1:] if words[0] == "model" else words
    if len(names) != 1:
        raise click.UsageError("Give one MODEL, as in `toolkit get model resnet50`.")
    from toolkit.commands.get import get

    result = get(names[0], **arguments)
    if as_json:
        print_json(result.to_json())
    else:
        print_fields((name, value) for name, value in _fields(result) if value)


def _fields(result: "GetResult") -> list[tuple[str, str | None]]:
    from toolkit.models.store import has_only_weak_evidence

    info = result.bundle.info
    source, quantization = info.source, info.quantization
    origin = [source.name, source.revision and source.revision[:10], source.license]
    fields: list[tuple[str, str | None]] = [
        ("Model", f"{info.name}, {info.variant}, {result.format}, {human_size(result.size_bytes)}"),
        ("Why", result.reason),
        ("Source", ", ".join(filter(None, origin))),
        ("Outputs", None if quantization and quantization.check else _describe_outputs(result)),
        ("Optimizations", ", ".join(info.savings)),
        ("Pruned", str(info.pruning or "")),
        *(
            ("Shortened", f"embeds the first {step['tokens']} tokens of a text")
            for step in info.recipe
            if step.get("step") == "shorten"
        ),
        ("Photos", _describe_photos(info)),
        ("Cascade", str(info.cascade or info.rescoring or "")),
    ]
    if quantization:
        weights = {
            7: "7 bits, which are safe on any CPU; 8 bits could overflow without VNNI",
            8: f"8 bits, which {info.target and info.target.name} sums without overflow",
        }
        fields += [
            ("Recipe", quantization.recipe),
            ("Weights", weights.get(quantization.weight_bits or 0)),
        ]
        if quantization.check:
            fields += _check_fields(
                quantization.check, bool(info.pruning and info.pruning.positions)
            )
    if info.variant != "float":
        unmeasured = "not measured; `toolkit eval` compares it with float on your data"
        if has_only_weak_evidence(result.bundle):
            unmeasured = (
                "not proven, as the stored figure did not judge every output in a way that suits "
                "it; `toolkit eval` measures it again"
            )
        steps = (quantization, info.pruning)
        fields += [
            ("Calibration", next((step.calibration for step in steps if step), None)),
            ("Accuracy", str(result.accuracy or unmeasured)),
        ]
    if release := info.oldest_runtime.get("onnxruntime"):
        opset = f" (opset {info.opset})" if info.opset else ""
        fields.append(("Runtime", f"ONNX Runtime {release} or later{opset}"))
    return [*fields, ("Tuned", str(info.tuning or "")), ("Path", str(result.path))]


def _describe_photos(info: "BundleInfo") -> str | None:
    if info.processor:
        return f"prepared and decoded by {info.processor}; loading this Bundle takes --trust-code"
    if not ((image := info.image) and info.task in ("object-detection", "image-segmentation")):
        return None
    size = f"{'letterboxed' if image.letterbox else 'resized'} to {image.size[0]}x{image.size[1]}"
    if image.longest:
        size = (
            f"resized to a short side of {image.resize}, and a long one of at most {image.longest}"
        )
    return size + (
        ", and decoded at a reduced size where they are JPEG" if image.reduces_jpeg else ""
    )


def _describe_outputs(result: "GetResult") -> str:
    kinds = "; ".join(f"{kind.name} as {kind}" for kind in result.outputs)
    if result.bundle.info.task or all(kind.is_given for kind in result.outputs):
        return kinds
    return kinds and f"{kinds}. `toolkit eval` checks this guess; --output-kind overrides it."


def _check_fields(check: "SelfCheck", is_before_pruning: bool) -> list[tuple[str, str | None]]:
    when = ", before pruning" if is_before_pruning else ""
    lines = [f"{check}{when}", *map(str, check.outputs)]
    worst_first = sorted(check.repairs, key=lambda repair: repair.snr_db or 0)
    repairs = list(map(str, worst_first[:_SHOWN_REPAIRS]))
    if others := worst_first[_SHOWN_REPAIRS:]:
        count = plural(sum(len(repair.layers) for repair in others), "more layer")
        repairs.append(f"--json lists {count}.")
    if any(repair.remedy == "float" for repair in check.repairs):
        repairs.append(f"{check.int8_share:.0%} of the layers' work is in int8.")
    return [
        (heading if index == 0 else "", line)
        for heading, section in (("Self-check", lines), ("Repairs", repairs))
        for index, line in enumerate(section)
    ]
