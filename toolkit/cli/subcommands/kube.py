from pathlib import Path
from typing import Any

import click

from toolkit import progress
from toolkit.cli import options
from toolkit.cli.help import Command


@click.command("kube", cls=Command)
@options.model_argument()
@click.option("--image", required=True, metavar="REF", help="What `toolkit build MODEL` made.")
@click.option("--replicas", type=int, default=1, metavar="N", help="Pods (1).")
@click.option("--max-replicas", type=int, metavar="N", help="Add an autoscaler, up to so many.")
@click.option("--cpus", type=int, metavar="N", help="For each pod. By default as tuned, or 2.")
@click.option("--name", metavar="NAME", help="For the objects. By default the model's.")
@click.option("--namespace", metavar="NAME", help="By default the context's own.")
@click.option("--output", type=Path, metavar="FILE", help="By default stdout.")
@options.variant_option
@options.backend_option
@options.target_option
@options.making_options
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
        progress.note(f"Wrote {output}. `kubectl apply -f` takes it.")
    else:
        click.echo(text, nl=False)
