"""`toolkit run`."""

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
    "--output",
    type=Path,
    metavar="FILE",
    help="Write the predictions to a .json, .jsonl, .csv, .tsv or .parquet file.",
)
@click.option(
    "--keep-columns",
    metavar="A,B,...",
    help="The input columns to copy into each prediction, or `all`.",
)
@click.option(
    "--text", is_flag=True, help="Take each INPUT as a text, even if a file has that name."
)
@options.task_options(shaping=True)
@options.compression_options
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
    """Print or save a model's predictions for images, texts or rows.

    An INPUT is an image, a text, a data file or a folder of images or of a table's parts. A data
    file is CSV, TSV, JSON, JSON Lines, Parquet, .xlsx, SQuAD, CoNLL, .txt or .npz, and may be
    compressed if it is text. For question answering, give the questions first, and then their
    context as a text or a file.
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
        unit = "row" if arguments["columns"].skip_bad_rows else "prediction"
        progress.note(f"Wrote {plural(count, unit)} to {output}.")
    if as_json:
        print_json({"predictions": [plain(row) for chunk in chunks for row in chunk]})
    elif not output:
        print_text("\n\n".join(outputs.as_text(row, task) for chunk in chunks for row in chunk))
