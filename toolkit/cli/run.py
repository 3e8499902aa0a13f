from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.output import print_json, print_text

if TYPE_CHECKING:
    from toolkit.inference.predict import Prediction


@click.command("run")
@click.argument("model")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@options.variant_option
@options.backend_option
@click.option(
    "--top-k", type=click.IntRange(1), default=5, metavar="N", help="Classes to show (default 5)."
)
@click.option("--output", type=Path, metavar="FILE", help="Write a .json, .jsonl, .csv or .tsv.")
@options.making_options
@options.model_options
@options.data_options
@options.json_option
def command(
    model: str,
    inputs: tuple[str, ...],
    top_k: int,
    output: Path | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Print a model's top classes for photos or sentences.

    An INPUT is a photo, a folder of photos, a sentence, or a TSV, CSV or .txt file of sentences.
    """
    from toolkit.inference import predict

    if output:
        predict.check_output(output, inputs)
    predictions = predict.run(model, inputs, top_k, **arguments)
    if output:
        predict.write_predictions(output, predictions)
        progress.note(f"Wrote {len(predictions):,} predictions to {output}.")
    if as_json:
        print_json({"predictions": [prediction.to_json() for prediction in predictions]})
    elif not output:
        print_text("\n\n".join(map(_describe, predictions)))


def _describe(prediction: "Prediction") -> str:
    heading = " | ".join(filter(None, (prediction.input, prediction.pair)))
    return "\n".join(
        [heading, *(f"  {entry.score:6.1%}  {entry.label}" for entry in prediction.top)]
    )
