from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import print_json, print_text
from toolkit.errors import plural

_HEADING_LENGTH = 200


@click.command("run", cls=Command)
@options.model_argument()
@click.argument("inputs", nargs=-1, required=True, type=click.Path(), metavar="INPUT...")
@options.variant_option
@options.backend_option
@click.option(
    "--output", type=Path, metavar="FILE", help="Write a .json, .jsonl, .csv, .tsv or .parquet."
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
    from toolkit.inference import outputs, predict

    if output:
        outputs.check_output(output, inputs)
    with closing(predict.run(model, inputs, task_options, **arguments)) as streamed:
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
    texts = filter(None, (prediction["input"], prediction.get("pair")))
    heading = " | ".join(
        text if len(text) <= _HEADING_LENGTH else f"{text[:_HEADING_LENGTH]}..." for text in texts
    )
    return "\n".join([heading, *(f"  {line}" for line in _lines(prediction))])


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
        values = prediction[key]
        first = ", ".join(f"{value:.4f}" for value in values.ravel()[:4])
        size = "x".join(map(str, values.shape))
        yield f"{size} values: {first}, ... (--json or --output has them all)"
