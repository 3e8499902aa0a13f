"""`toolkit build`."""

import shlex
from typing import Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import human_size, print_fields, print_json


@click.command("build", cls=Command)
@options.model_argument("models", nargs=-1, metavar="[MODEL]...")
@options.image_options
@click.option(
    "--tag", "tags", multiple=True, metavar="NAME", help="The image's name. Can be repeated."
)
@click.option("--push", is_flag=True, help="Push each tag, with the credentials of `docker login`.")
@click.option(
    "--context",
    "--output",
    metavar="DIR",
    help="Write the build context to this folder for another builder, and build nothing.",
)
@click.option(
    "--with-parquet",
    is_flag=True,
    help="Add pyarrow, so that commands inside the image and --kube Jobs can read Parquet.",
)
@click.option(
    "--sbom", metavar="FILE", help="Write the image's packages and models to FILE, as CycloneDX."
)
@click.option(
    "--check/--no-check",
    default=True,
    help="Whether to start each model in the image and check its outputs before tagging. "
    "Default: check.",
)
@click.option("--force", is_flag=True, help="Replace the --context folder if it exists.")
@options.model_options
@options.data_options
@options.json_option
def command(
    models: tuple[str, ...], name: tuple[str, ...], as_json: bool, **arguments: Any
) -> None:
    """Build a container image that serves models.

    The image holds what each --target needs, and chooses for its CPU when it starts. Several
    Bundles of one model are alternatives to choose from. With no MODEL, it holds only the backend
    and toolkit.
    """
    from toolkit.commands.build import build

    result = build(options.named_models(models, name), **arguments)
    if as_json:
        print_json(result.to_json())
        return
    if result.image:
        ports = ["-p", "127.0.0.1:8998:8998"] if models else []
        next_step = ["docker", "run", "--rm", *ports, result.image]
    else:
        platform, *others = result.platform.split(",")
        folder = f"{result.context}/{platform.partition('/')[2]}" if others else result.context
        next_step = ["docker", "build", "--platform", platform, str(folder)]
    held = [
        f"{own.name}: {own.variant} on {own.backend} for {', '.join(own.targets)}"
        + (" (checked)" if own.checked else " (not checked)" if result.image else "")
        for own in result.models
    ]
    contents = f"{result.backend} for {result.target}".replace(",", ", ")
    fields = [
        ("Image", ", ".join(result.tags) + (" (pushed)" if result.pushed else "")),
        ("Context", result.context),
        ("Contents", f"{contents}, on {result.base_image}"),
        *(("Model", line) for line in held),
        ("Platform", result.platform.replace(",", ", ")),
        ("Size", human_size(result.size_bytes)),
        ("Digest", result.digest),
        ("SBOM", result.sbom),
        ("Next", shlex.join(next_step)),
    ]
    print_fields((name, value) for name, value in fields if value)
