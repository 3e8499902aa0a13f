"""`toolkit exec`."""

import sys
from typing import Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command


@click.command("exec", cls=Command, context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option(
    "--model",
    metavar="MODEL",
    help="Prepare this model. The command finds its Bundle in TOOLKIT_MODEL, and its model "
    "file in TOOLKIT_MODEL_FILE.",
)
@options.variant_option
@options.backend_option
@options.compression_options
@options.executor_options
@options.model_options
@options.data_options
def command(words: tuple[str, ...], **arguments: Any) -> None:
    """Run any command in a backend's environment.

    In COMMAND, `python` is the interpreter that has the backend's packages. toolkit exits with the
    command's exit code.
    """
    from toolkit.commands.execute import execute

    sys.exit(execute(words, **arguments))
