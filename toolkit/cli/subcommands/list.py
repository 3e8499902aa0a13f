import click

from toolkit.cli.options import VARIANT_NAMES, json_option
from toolkit.cli.output import print_json, print_table, print_text


@click.command("list")
@click.option("--task", help="Only the models for this task.")
@json_option
def command(task: str | None, as_json: bool) -> None:
    """List the models in the zoo."""
    from toolkit.models.sources.manifests import entries
    from toolkit.tasks import task_name

    wanted = task and task_name(task)
    models = [entry.to_json() for entry in entries().values() if wanted in (None, entry.task)]
    if as_json:
        print_json({"models": models})
        return
    rows = [
        (
            m["name"] + "*" * (not m["verified"]),
            m["task"] or "",
            m["license"] or "",
            m["description"],
        )
        for m in models
    ]
    print_table(("name", "task", "licence", "description"), rows)
    print_text(f"\nEach network comes as {VARIANT_NAMES}; an estimator as float.")
    if not all(model["verified"] for model in models):
        print_text(
            "* Unverified: tested on that architecture with seeded weights, not the real ones."
        )
