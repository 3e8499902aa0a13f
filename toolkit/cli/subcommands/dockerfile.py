"""`toolkit dockerfile`."""

from pathlib import Path
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command


@click.command("dockerfile", cls=Command)
@options.model_argument("models", nargs=-1, metavar="[MODEL]...")
@options.image_options
@click.option(
    "--output",
    type=Path,
    metavar="PATH",
    help="Write to this file, or to a Dockerfile in this folder. Default: print it.",
)
@options.model_options
@options.data_options
def command(
    models: tuple[str, ...], name: tuple[str, ...], output: Path | None, **arguments: Any
) -> None:
    """Print the Dockerfile that `toolkit build` would use."""
    from toolkit.commands.build import dockerfile
    from toolkit.files import write_atomically

    text = dockerfile(options.named_models(models, name), **arguments)
    if output is None:
        click.echo(text, nl=False)
        return
    is_file = output.suffix or output.name.lower().endswith(("dockerfile", "containerfile"))
    if output.is_dir() or not (is_file or output.exists()):
        output /= "Dockerfile"
    write_atomically(output, text)
    progress.note(f"Wrote {output}. `toolkit build --context DIR` adds the files that it copies.")
