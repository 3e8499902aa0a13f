import sys
from typing import Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command


@click.command("exec", cls=Command, context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--model", metavar="MODEL", help="Its paths go in TOOLKIT_MODEL, TOOLKIT_MODEL_FILE.")
@options.variant_option
@options.backend_option
@options.making_options
@options.where_options
@options.model_options
@options.data_options
def command(words: tuple[str, ...], **arguments: Any) -> None:
    """Run any command with a build, its settings and a model.

    `python` is the interpreter of the backend's build. toolkit exits with the command's exit code.
    """
    from toolkit.commands.execute import execute

    sys.exit(execute(words, **arguments))
