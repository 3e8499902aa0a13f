import shlex
from typing import Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import human_size, print_fields, print_json


@click.command("build", cls=Command)
@options.model_argument(required=False)
@options.image_options
@click.option("--tag", "tags", multiple=True, metavar="NAME", help="The image's name. Repeatable.")
@click.option("--push", is_flag=True, help="Push each tag, with Docker's own credentials.")
@click.option(
    "--context", "--output", metavar="DIR", help="Only write the files, for another builder."
)
@click.option("--force", is_flag=True, help="Replace a --context folder that exists.")
@options.model_options
@options.data_options
@options.json_option
def command(model: str | None, as_json: bool, **arguments: Any) -> None:
    """Build an image for a backend, a CPU and perhaps a model."""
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
        ("Holds", f"{result.backend} for {result.target}, on {result.base_image}"),
        ("Platform", result.platform),
        ("Size", human_size(result.size_bytes)),
        ("Digest", result.digest),
        ("Next", shlex.join(next_step)),
    ]
    print_fields((name, value) for name, value in fields if value)
