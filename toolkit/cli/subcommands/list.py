"""`toolkit list`."""

import time
from typing import TYPE_CHECKING

import click

from toolkit.cli.options import VARIANT_NAMES, json_option
from toolkit.cli.output import human_size, print_json, print_table, print_text
from toolkit.errors import plural

if TYPE_CHECKING:
    from toolkit.models.inventory import StoredBundle


@click.command("list")
@click.option("--task", metavar="NAME", help="List only the models for this task.")
@click.option("--stored", is_flag=True, help="List the Bundles on disk, in place of the zoo.")
@json_option
def command(task: str | None, stored: bool, as_json: bool) -> None:
    """List the models in the zoo, which commands take by name, or those on disk."""
    from toolkit.models.sources.manifests import entries
    from toolkit.tasks import task_name

    wanted = task and task_name(task)
    if stored:
        _list_stored(wanted, as_json)
        return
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


def _list_stored(task: str | None, as_json: bool) -> None:
    from toolkit.files import home
    from toolkit.models.inventory import stored_bundles

    found = [own for own in stored_bundles() if not task or (own.info and own.info.task == task)]
    total, folder = sum(own.size_bytes for own in found), home() / "store"
    if as_json:
        print_json({"models": [own.to_json() for own in found], "size_bytes": total})
    elif not found:
        print_text(f"There are no Bundles{f' for {task}' if task else ''} in {folder}.")
    else:
        headings = "model", "variant", "format", "accuracy", "size", "last used"
        print_table(headings, map(_stored_cells, found), text_columns=4)
        print_text(f"\n{plural(len(found), 'Bundle')}, {human_size(total)}, in {folder}.")
        print_text("`toolkit clean MODEL` and `toolkit clean --older-than 30d` delete some.")


def _stored_cells(stored: "StoredBundle") -> list[str]:
    info, found, variant, accuracy = stored.info, stored.accuracy, "damaged", ""
    if info:
        words = [
            info.variant,
            info.pruning and f"{info.pruning.ratio:.0%}",
            info.quantization and not info.pruning and info.quantization.recipe,
            info.cascade and info.variant != "cascade" and "cascade",
            any(step.get("step") == "stage" for step in info.recipe) and "stage",
        ]
        variant = " ".join(own for own in words if own) + (", tuned" if info.tuning else "")
        accuracy = "" if info.variant == "float" else "not measured"
    if found:
        accuracy = f"{found.metric} {found.value:.1f}, drop {found.drop:z.1f}"
    size, age = human_size(stored.size_bytes), time.time() - stored.last_used.timestamp()
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    ages = (f"{plural(int(age // seconds), unit)} ago" for unit, seconds in units if age >= seconds)
    return [stored.name, variant, info.format if info else "", accuracy, size, next(ages, "now")]
