"""`toolkit serve`."""

import signal
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.parameter_types import CommaList, Duration


def _port_option(name: str, default: int) -> options.Decorator:
    return click.option(
        f"--{name.lower()}-port",
        type=click.IntRange(0, 65535),
        default=default,
        envvar=f"TOOLKIT_{name.upper()}_PORT",
        metavar="N",
        help=f"The {name} port; 0 takes any free port. Default: {default}.",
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
    help=f"The variant of each model. {options.DEFAULT_VARIANT_HELP}",
)
@options.backends_option
@click.option(
    "--name", multiple=True, metavar="NAME,...", help="The name under which each model is served."
)
@click.option(
    "--repository",
    metavar="DIR",
    help="Serve the models in this folder, which are Bundles or have the form NAME/VERSION/FILE.",
)
@click.option(
    "--allow-load", is_flag=True, help="Let clients load and unload the repository's models."
)
@click.option(
    "--preload/--no-preload",
    default=True,
    help="Whether to load the repository's models at start-up. Default: load them.",
)
@click.option(
    "--host",
    metavar="ADDRESS",
    help="The address to listen on. Default: 127.0.0.1, or in an image every IPv4 and IPv6 "
    "address.",
)
@_port_option("HTTP", 8998)
@_port_option("gRPC", 50051)
@options.api_key_option
@click.option(
    "--tls-cert", metavar="FILE", help="A PEM certificate, which turns on TLS for both ports."
)
@click.option("--tls-key", metavar="FILE", help="The certificate's private key, as PEM.")
@_count_option(
    "--threads", "The number of threads for each worker. Default: as tuned, or to fit the CPU."
)
@_count_option(
    "--instances", "The number of workers for each model. Default: as tuned, or to fit the CPU."
)
@click.option(
    "--divide-cores/--share-cores",
    default=None,
    help="Whether each MODEL gets cores of its own, or all may use every core. Default: divide "
    "them in an image, and share them elsewhere.",
)
@_count_option(
    "--max-batch", "The largest number of rows in a dynamic batch; 1 turns batching off."
)
@_count_option(
    "--max-queue", "How many requests may wait for each model. Default: 128.", default=128
)
@click.option(
    "--max-body", default="64m", metavar="SIZE", help="The size limit for a request. Default: 64m."
)
@click.option(
    "--timeout",
    type=Duration(),
    default="2m",
    help="Restart a worker that gives no answer for this long. Default: 2m.",
)
@click.option(
    "--audit",
    type=float,
    default=0.0,
    metavar="SHARE",
    help="Check this share of a cascade's early answers against its last stage, such as 0.01.",
)
@options.compression_options
@options.model_options
@options.data_options
def command(
    models: tuple[str, ...], name: tuple[str, ...], max_body: str, **arguments: Any
) -> None:
    """Serve models over HTTP and gRPC.

    The server speaks the Open Inference Protocol. --variant and --backend take one value for all
    the models, or one for each. After SIGTERM or Ctrl-C, the server answers the requests that it
    has accepted, and then stops.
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
            # A second SIGTERM must not interrupt the last requests, though a second Ctrl-C may.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
