"""`toolkit build`."""

import shlex
from typing import Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import human_size, print_fields, print_json


@click.command("build", cls=Command)
@options.model_argument(required=False)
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
@click.option("--force", is_flag=True, help="Replace the --context folder if it exists.")
@options.model_options
@options.data_options
@options.json_option
def command(model: str | None, as_json: bool, **arguments: Any) -> None:
    """Build a container image that serves a model.

    The image is for one backend and one kind of CPU. With no MODEL, it holds only the backend and
    toolkit.
    """
    from toolkit.commands.build import build

    result = build(model, **arguments)
    if as_json:
        print_json(result.to_json())
        return
    if result.image:
        ports = ["-p", "127.0.0.1:8998:8998"] if model else []
        next_step = ["docker", "run", "--rm", *ports, result.image]
    else:
        next_step = ["docker", "build", "--platform", result.platform, str(result.context)]
    fields = [
        ("Image", ", ".join(result.tags) + (" (pushed)" if result.pushed else "")),
        ("Context", result.context),
        ("Contents", f"{result.backend} for {result.target}, on {result.base_image}"),
        ("Platform", result.platform),
        ("Size", human_size(result.size_bytes)),
        ("Digest", result.digest),
        ("Next", shlex.join(next_step)),
    ]
    print_fields((name, value) for name, value in fields if value)
