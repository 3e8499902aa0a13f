from typing import TYPE_CHECKING, Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import human_size, print_fields, print_json

if TYPE_CHECKING:
    from toolkit.zoo.get import GetResult


@click.command("get", cls=Command)
@options.model_argument("words", nargs=-1, required=True, metavar="[model] MODEL")
@click.option(
    "--variant",
    shell_complete=options.complete_variant,
    help=f"{options.VARIANT_NAMES}. By default, the one that suits the CPU.",
)
@click.option("--format", help="onnx (the default), torch, torchscript, tensorflow or sklearn.")
@options.target_option
@options.making_options
@click.option("--output", metavar="PATH", help="Copy it to a folder, a .zip or a bare model file.")
@click.option("--force", is_flag=True, help="Replace an --output that exists.")
@options.model_options
@options.data_options
@options.json_option
def command(words: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Fetch, export, quantize and prune a model.

    MODEL is a zoo name, a model's file or folder, a Bundle, or a Hugging Face folder or id.
    """
    names = words[1:] if words[0] == "model" else words
    if len(names) != 1:
        raise click.UsageError("Give one MODEL, as in `toolkit get model resnet50`.")
    from toolkit.zoo.get import get

    result = get(names[0], **arguments)
    if as_json:
        print_json(result.to_json())
    else:
        print_fields((name, value) for name, value in _fields(result) if value)


def _fields(result: "GetResult") -> list[tuple[str, str | None]]:
    info = result.bundle.info
    source, made = info.source, info.quantization
    origin = [source.name, source.revision and source.revision[:10], source.license]
    fields: list[tuple[str, str | None]] = [
        ("Model", f"{info.name}, {info.variant}, {info.format}, {human_size(result.size_bytes)}"),
        ("Why", result.reason),
        ("Source", ", ".join(filter(None, origin))),
        ("Savings", ", ".join(info.savings)),
        ("Pruned", str(info.pruning or "")),
    ]
    if made:
        weights = {
            7: "7 bits, as 8 could overflow without VNNI; right on any CPU",
            8: f"8 bits, which {info.target and info.target.name} sums without overflow",
        }
        fields += [("Recipe", made.recipe), ("Weights", weights.get(made.weight_bits or 0))]
    if info.variant != "float":
        unmeasured = "not measured; `toolkit eval` compares it with float on your data"
        fields += [
            ("Calibration", next((c.calibration for c in (made, info.pruning) if c), None)),
            ("Accuracy", str(result.accuracy or unmeasured)),
        ]
    return [*fields, ("Tuned", str(info.tuning or "")), ("Path", str(result.path))]
