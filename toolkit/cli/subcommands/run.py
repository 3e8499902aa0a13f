from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import print_json, print_text
from toolkit.errors import plural

_HEADING_LENGTH = 200
_SHOWN_VALUES = 4


@click.command("run", cls=Command)
@options.model_argument()
@click.argument("inputs", nargs=-1, required=True, type=click.Path(), metavar="INPUT...")
@options.variant_option
@options.backend_option
@click.option(
    "--output", type=Path, metavar="FILE", help="Write a .json, .jsonl, .csv, .tsv or .parquet."
)
@click.option(
    "--keep-columns", metavar="A,B,...", help="Input columns to carry into the result, or `all`."
)
@options.task_options(shaping=True)
@options.making_options
@options.model_options
@options.data_options
@options.json_option
def command(
    model: str,
    inputs: tuple[str, ...],
    task_options: dict[str, Any],
    output: Path | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Print or save what a model makes of photos, texts or rows.

    An INPUT is a photo, a folder of photos, a text, or a CSV, TSV, JSON Lines, Parquet, SQuAD,
    CoNLL, .txt or .npz file. Questions come first, and then their context or its file.
    """
    from toolkit.commands.run import run
    from toolkit.inference import outputs

    if output:
        outputs.check_output(output, inputs)
    with closing(run(model, inputs, task_options, **arguments)) as streamed:
        chunks: Iterable[list[dict[str, Any]]] = (
            streamed if output and not as_json else list(streamed)
        )
        if output:
            count = outputs.write_predictions(output, chunks, task_options.get("top_k"))
            progress.note(f"Wrote {plural(count, 'prediction')} to {output}.")
    if as_json:
        print_json({"predictions": [outputs.plain(own) for chunk in chunks for own in chunk]})
    elif not output:
        print_text("\n\n".join(_described(own) for chunk in chunks for own in chunk))


def _described(prediction: dict[str, Any]) -> str:
    kept = getattr(prediction, "kept", ())
    result = {key: value for key, value in prediction.items() if key not in kept}
    texts = filter(None, (result["input"], result.get("pair")))
    heading = " | ".join(
        text if len(text) <= _HEADING_LENGTH else f"{text[:_HEADING_LENGTH]}..." for text in texts
    )
    lines = [f"{name}: {prediction[name]}" for name in kept]
    outputs = result.pop("outputs", {})
    if outputs:
        # The main output is among them.
        result.pop("values", None)
    lines += [*_lines(result), *(f"{name}: {_summary(own)}" for name, own in outputs.items())]
    return "\n".join([heading, *(f"  {line}" for line in lines)])


def _lines(prediction: dict[str, Any]) -> Iterator[str]:
    for entry in prediction.get("top", prediction.get("entities", ())):
        words = entry.get("label", entry.get("answer")) or "(no answer)"
        if "word" in entry:
            kind = entry.get("entity_group", entry.get("entity"))
            words = f"{kind:<6} {prediction['input'][entry['start'] : entry['end']]}"
        place = f" ({entry['start']}:{entry['end']})" if "start" in entry else ""
        is_chance = 0 <= entry["score"] <= 1.01
        yield f"{entry['score']:{'6.1%' if is_chance else '6.2f'}}  {words}{place}"
    if prediction.get("entities") == []:
        yield "(no entities)"
    if "label" in prediction and "top" not in prediction:
        yield prediction["label"]
    elif "value" in prediction:
        yield f"{prediction['value']:.6g}"
    elif "similarity" in prediction:
        yield f"similarity {prediction['similarity']:.3f}"
    elif key := next((k for k in ("embedding", "states", "values") if k in prediction), None):
        yield _summary(prediction[key])


def _summary(values: Any) -> str:
    """Show the first values of an array, of a map, or of each in a list of them."""
    if isinstance(values, list):
        return " | ".join(map(_summary, values))
    if isinstance(values, dict):
        size, count = str(len(values)), len(values)
        shown = [f"{key} {value:.4f}" for key, value in islice(values.items(), _SHOWN_VALUES)]
    else:
        size, count = "x".join(map(str, values.shape)), values.size
        form = ".4f" if values.dtype.kind == "f" else ""
        shown = [format(value, form) for value in values.ravel()[:_SHOWN_VALUES].tolist()]
    if count <= _SHOWN_VALUES:
        return ", ".join(shown) or "(empty)"
    return f"{size} values: {', '.join(shown)}, ... (--json or --output has them all)"
