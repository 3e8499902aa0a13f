import signal
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.options import CommaList, Duration


def _port_option(name: str, default: int) -> options.Decorator:
    return click.option(
        f"--{name}-port",
        type=click.IntRange(0, 65535),
        default=default,
        envvar=f"TOOLKIT_{name.upper()}_PORT",
        metavar="N",
        help=f"{default} by default; 0 takes any free one.",
    )


def _count_option(name: str, help_text: str, default: int | None = None) -> options.Decorator:
    return click.option(name, type=click.IntRange(1), metavar="N", help=help_text, default=default)


@click.command("serve", cls=Command)
@options.model_argument("models", nargs=-1, required=False, metavar="MODEL...")
@click.option(
    "--variant",
    type=CommaList(),
    shell_complete=options.complete_variant,
    metavar="NAME,...",
    help="By default a Bundle's own, otherwise float.",
)
@options.backends_option
@click.option("--name", multiple=True, metavar="NAME,...", help="What clients call each model.")
@click.option("--repository", metavar="DIR", help="Serve its Bundles and NAME/1/FILE folders.")
@click.option("--allow-load", is_flag=True, help="Let clients load and unload its models.")
@click.option(
    "--preload/--no-preload", default=True, help="Load the repository at the start (yes)."
)
@click.option("--host", metavar="ADDRESS", help="127.0.0.1 by default; in an image, 0.0.0.0.")
@_port_option("http", 8998)
@_port_option("grpc", 50051)
@options.api_key_option
@click.option("--tls-cert", metavar="FILE", help="A PEM certificate, for both ports.")
@click.option("--tls-key", metavar="FILE", help="Its PEM key.")
@_count_option("--threads", "Threads for each worker. By default as tuned, or to fit the CPU.")
@_count_option("--instances", "Workers for each model. By default as tuned, or to fit the CPU.")
@_count_option("--max-batch", "The most rows in a dynamic batch; 1 turns batching off.")
@_count_option("--max-queue", "Requests that may wait for each model (128).", default=128)
@click.option("--max-body", default="64m", metavar="SIZE", help="The largest request (64m).")
@click.option("--timeout", type=Duration(), default="2m", help="When a worker counts as hung (2m).")
@options.making_options
@options.model_options
@options.data_options
def command(
    models: tuple[str, ...], name: tuple[str, ...], max_body: str, **arguments: Any
) -> None:
    """Serve models over HTTP and gRPC.

    The server speaks the Open Inference Protocol. --variant and --backend take one value for all
    the models, or one for each. SIGTERM or Ctrl-C ends it once the accepted requests are answered.
    """
    from toolkit.execution.limits import parse_size
    from toolkit.protocol.memory import keep_freed_memory
    from toolkit.serving.server import Server

    keep_freed_memory()
    names = [part for value in name for part in value.split(",")]
    with Server(
        models, name=names, max_body=parse_size(max_body, "--max-body", 1024), **arguments
    ) as server:
        try:
            progress.note(server.announcement())
            while True:
                signal.pause()
        except (KeyboardInterrupt, SystemExit):
            # A second SIGTERM must not cut the answers short, though a second Ctrl-C may.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
