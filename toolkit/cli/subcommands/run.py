"""`toolkit run`."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import print_json, print_text, printable
from toolkit.cli.task_options import task_flags
from toolkit.errors import plural


class _RunCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Take `--pooling` with no mode as the opposite of `--no-pooling`."""
        from toolkit.bundle.processing import POOLING_MODES
        from toolkit.tasks.common.pooling import MODE_NAMES

        kept: list[str] = []
        after_flag = ""
        end = args.index("--") if "--" in args else len(args)
        for word, following in pairwise([*args[:end], ""]):
            if word == "--pooling" and following.lower() not in MODE_NAMES:
                kept = [own for own in kept if own != "--no-pooling"]
                after_flag = following
            else:
                kept.append(word)
        rest = super().parse_args(ctx, kept + args[end:])
        inputs = ctx.params.get("inputs") or ()
        is_word = re.fullmatch(r"[\w-]+", after_flag) and not os.path.lexists(after_flag)
        if is_word and after_flag in inputs and len(inputs) > 1:
            progress.warn(
                f"{after_flag!r} is not a mode of --pooling, so it is taken as an input. The modes "
                f"are {', '.join(POOLING_MODES)}."
            )
        return rest


@click.command("run", cls=_RunCommand)
@options.model_argument()
@click.argument("inputs", nargs=-1, required=True, type=click.Path(), metavar="INPUT...")
@options.variant_option
@options.backend_option
@click.option(
    "--output",
    type=Path,
    metavar="FILE",
    help="Write the predictions to a .json, .jsonl, .csv, .tsv or .parquet file, embeddings to "
    "a .npy file, generated text to a .txt file, or subtitles to a .srt or .vtt file.",
)
@click.option(
    "--draw", metavar="DIR", help="Save each photo with its boxes or masks in this folder."
)
@click.option(
    "--masks", metavar="DIR", help="Save each photo's mask in this folder, as a PNG file."
)
@click.option(
    "--keep-columns",
    metavar="A,B,...",
    help="The input columns to copy into each prediction, or `all`.",
)
@click.option(
    "--text", is_flag=True, help="Take each INPUT as a text, even if a file has that name."
)
@task_flags(shaping=True)
@options.compression_options
@options.model_options
@options.no_pooling_option
@options.data_options
@options.json_option
def command(
    model: str,
    inputs: tuple[str, ...],
    task_options: dict[str, Any],
    output: Path | None,
    as_json: bool,
    no_pooling: bool,
    **arguments: Any,
) -> None:
    """Print or save a model's predictions for images, texts, recordings or rows.

    An INPUT is an image, a text, a recording, a data file, or a folder of such files. A data
    file is CSV, TSV, JSON, JSON Lines, Parquet, .xlsx, SQuAD, CoNLL, .txt or .npz, and may be
    compressed if it is text. For question answering, give the questions first, and then their
    context as a text or a file.
    """
    from toolkit.commands.run import run
    from toolkit.inference import outputs
    from toolkit.inference.prediction_tables import plain

    if no_pooling:
        task_options["pooling"] = False
    if "query" in task_options:
        arguments["task"] = arguments["task"] or "reranking"
    if output:
        outputs.check_output(output, inputs)
        arguments["output_suffix"] = output.suffix.lower()
    pieces: list[str] = []

    def print_piece(piece: str) -> None:
        pieces.append(piece)
        click.echo("\t".join(map(printable, piece.split("\t"))), nl=False)

    on_text = None if output or as_json else print_piece
    with run(model, inputs, task_options, on_text=on_text, **arguments) as (task, streamed):
        chunks = streamed if output and not as_json else list(streamed)
        if output:
            count = outputs.write_predictions(output, chunks, task, task_options.get("top_k"))
    if output:
        unit = "row" if arguments["columns"].skip_bad_rows else "prediction"
        progress.note(f"Wrote {plural(count, unit)} to {output}.")
    for name, folder in ("drawings", arguments["draw"]), ("masks", arguments["masks"]):
        if folder:
            progress.note(f"Saved the {name} in {folder}.")
    if as_json:
        print_json({"predictions": [plain(row) for chunk in chunks for row in chunk]})
    elif pieces:
        click.echo()
        if chunks and next(iter(chunks))[0]["finish_reason"] == "length":
            progress.note("The answer stopped at its limit. --max-new-tokens raises that.")
    elif not output:
        print_text("\n\n".join(outputs.as_text(row, task) for chunk in chunks for row in chunk))
