from pathlib import Path
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import print_json, print_text
from toolkit.errors import plural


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
    """Print or save what a model makes of images, texts or rows.

    An INPUT is an image, a folder of images, a text, or a CSV, TSV, JSON Lines, Parquet, SQuAD,
    CoNLL, .txt or .npz file. Questions come first, and then their context or its file.
    """
    from toolkit.commands.run import run
    from toolkit.inference import outputs
    from toolkit.inference.prediction_tables import plain

    if output:
        outputs.check_output(output, inputs)
    with run(model, inputs, task_options, **arguments) as (task, streamed):
        chunks = streamed if output and not as_json else list(streamed)
        if output:
            count = outputs.write_predictions(output, chunks, task, task_options.get("top_k"))
    if output:
        progress.note(f"Wrote {plural(count, 'prediction')} to {output}.")
    if as_json:
        print_json({"predictions": [plain(own) for chunk in chunks for own in chunk]})
    elif not output:
        print_text("\n\n".join(outputs.as_text(own, task) for chunk in chunks for own in chunk))
