"""The `toolkit` command, and the one place where errors become messages and exit codes."""

import signal
import sys
from importlib import import_module
from types import FrameType
from typing import Any, NoReturn

import click

from toolkit import __version__
from toolkit.cli.output import printable
from toolkit.cli.reporter import showing_progress
from toolkit.errors import chain_of, full_traceback, suggest, unexpected

# --help lists the commands in this order, which is the order in which they are usually run.
_COMMANDS = (
    "detect",
    "setup",
    "list",
    "get",
    "run",
    "bench",
    "eval",
    "tune",
    "exec",
    "dockerfile",
    "build",
    "serve",
    "kube",
    "init",
    "apply",
    "report",
    "compare",
    "clean",
)


def _remember_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.meta["debug"] = True


_debug_option = click.Option(
    ["--debug"],
    is_flag=True,
    expose_value=False,
    callback=_remember_debug,
    help="Show a traceback, and a runtime's whole message, if the command fails.",
)


def _exit_interrupted() -> NoReturn:
    click.echo("Interrupted.", err=True)
    sys.exit(128 + signal.SIGINT)


class _Toolkit(click.Group):
    """The command group, which imports a subcommand only when needed and reports its errors."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command {cmd_name!r}. {suggest(cmd_name, _COMMANDS)}")
        command: click.Command = import_module(f"toolkit.cli.subcommands.{cmd_name}").command
        if _debug_option not in command.params:
            command.params.append(_debug_option)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # `--help` imports every command from here.
        try:
            return super().parse_args(ctx, args)
        except KeyboardInterrupt:
            _exit_interrupted()

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with showing_progress():
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            _exit_interrupted()
        except Exception as error:
            # A native library that is interrupted while it loads raises an ImportError instead.
            if any(isinstance(link, KeyboardInterrupt) for link in chain_of(error)):
                _exit_interrupted()
            known = unexpected(error)
            if ctx.meta.get("debug"):
                click.echo(full_traceback(error), err=True, nl=False)
            prefix = click.style("Error:", fg="red", bold=True)
            click.echo(f"{prefix} {printable(known.message)}", err=True)
            if known.hint:
                click.echo(printable(known.hint), err=True)
            sys.exit(known.exit_code)


@click.group(
    cls=_Toolkit,
    params=[_debug_option],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="toolkit")
def cli() -> None:
    """Find the fastest accurate way to run a model on this CPU.

    Each command downloads, installs and converts whatever it needs, so you can start with any of
    them. Try `toolkit bench resnet50`, and see `toolkit COMMAND --help` for a command's options.
    """


def _exit_cleanly(number: int, _: FrameType | None) -> None:
    sys.exit(128 + number)


def main() -> None:
    # Raising SystemExit unwinds the stack, which stops workers and removes half-written files.
    signal.signal(signal.SIGTERM, _exit_cleanly)
    cli(prog_name="toolkit")
