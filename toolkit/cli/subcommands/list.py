"""`toolkit list`."""

import click

from toolkit.cli.options import VARIANT_NAMES, json_option
from toolkit.cli.output import print_json, print_table, print_text


@click.command("list")
@click.option("--task", metavar="NAME", help="List only the models for this task.")
@json_option
def command(task: str | None, as_json: bool) -> None:
    """List the models in the zoo, which commands take by name."""
    from toolkit.models.sources.manifests import entries
    from toolkit.tasks import task_name

    wanted = task and task_name(task)
    models = [entry.to_json() for entry in entries().values() if wanted in (None, entry.task)]
    if as_json:
        print_json({"models": models})
        return
    rows = [
        (
            model["name"] if model["verified"] else f"{model['name']}*",
            model["task"] or "",
            model["license"] or "",
            model["description"],
        )
        for model in models
    ]
    print_table(("name", "task", "licence", "description"), rows)
    print_text(f"\nA network can be {VARIANT_NAMES}. An estimator is always float.")
    if not all(model["verified"] for model in models):
        print_text(
            "* Unverified: its architecture is tested with random weights, not the real ones."
        )
