"""`toolkit init`."""

from typing import Any

import click

from toolkit.cli import options
from toolkit.cli.help import Command
from toolkit.cli.output import print_json, print_text
from toolkit.cli.parameter_types import Duration


@click.command("init", cls=Command)
@options.model_argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--data", metavar="PATH", help="Typical inputs, best with labels, to tune on.")
@options.calibration_option
@click.option("--max-drop", type=float, metavar="POINTS", help="The accuracy that may be lost.")
@click.option("--goal", metavar="NAME", help="latency (the default) or throughput.")
@click.option("--budget", type=Duration(), help="The most time for each search. Default: 15m.")
@click.option("--variant", metavar="NAME", help="Make this variant, with no search.")
@click.option(
    "--target",
    multiple=True,
    metavar="CAPTURE",
    help="A CPU to serve on, as a name or a capture. Can be repeated. Default: this machine's.",
)
@click.option("--tag", "tags", multiple=True, metavar="REF", help="Add an image with this name.")
@click.option(
    "--output", default="toolkit.toml", metavar="FILE", help="The file. Default: toolkit.toml."
)
@click.option("--force", is_flag=True, help="Replace a project file that exists.")
@options.model_options
@options.data_options
@options.json_option
def command(
    models: tuple[str, ...], as_json: bool, label_map: dict[str, str] | None = None, **keys: Any
) -> None:
    """Write a project file, toolkit.toml, for some models.

    The options become keys of every model. `toolkit apply` then brings the project up to date.
    """
    from toolkit.commands.init import init

    path = init(models, label_map=label_map, **keys)
    if as_json:
        print_json({"path": str(path)})
    else:
        first = "Read it" if keys["data"] else "Give each model its data"
        print_text(f"Wrote {path}. {first}, and then run `toolkit apply`.")
