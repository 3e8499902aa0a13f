"""`toolkit kube`."""

from pathlib import Path
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command


@click.command("kube", cls=Command)
@options.model_argument()
@click.option("--image", required=True, metavar="REF", help="The image that `toolkit build` made.")
@click.option(
    "--replicas", type=int, default=1, metavar="N", help="The number of pods. Default: 1."
)
@click.option("--max-replicas", type=int, metavar="N", help="Autoscale up to this many pods.")
@click.option(
    "--cpus",
    type=int,
    metavar="N",
    help="The number of CPUs for each pod. Default: the tuned number, or else 2.",
)
@click.option(
    "--name",
    metavar="NAME",
    help="The name of the Deployment and the Service. Default: the model's name.",
)
@click.option(
    "--namespace",
    metavar="NAME",
    help="The namespace to deploy to. Default: that of kubectl's context.",
)
@click.option(
    "--output", type=Path, metavar="FILE", help="Write to this file. Default: print the manifests."
)
@options.variant_option
@options.backend_option
@options.targets_option
@options.compression_options
@options.model_options
@options.data_options
def command(model: str, output: Path | None, **arguments: Any) -> None:
    """Print a Kubernetes Deployment and Service for a model's image.

    Give MODEL, --variant, --backend and --target as they were given to `toolkit build`.
    """
    from toolkit.commands.kube import kube
    from toolkit.files import write_atomically

    text = kube(model, **arguments)
    if output:
        write_atomically(output, text)
        progress.note(f"Wrote {output}. Deploy it with `kubectl apply -f`.")
    else:
        click.echo(text, nl=False)
