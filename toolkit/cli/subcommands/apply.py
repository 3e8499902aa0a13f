"""`toolkit apply`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from toolkit.cli.options import json_option
from toolkit.cli.output import print_json, print_text

if TYPE_CHECKING:
    from toolkit.projects.results import AppliedBundle, ApplyResult

# The words for each action, once it is done and in a dry run.
_WORDS = {
    "none": ("up to date", "up to date"),
    "tune": ("tuned", "would be tuned"),
    "get": ("made", "would be made"),
    "remake": ("made again from the lock", "would be made again from the lock"),
    "relock": ("locked again, with the same Bundles", "would be locked again"),
    "remove": ("removed from the lock", "would be removed from the lock"),
    "build": ("built", "would be built"),
}


@click.command("apply")
@click.argument("project", required=False)
@click.option("--dry-run", is_flag=True, help="Show what would be done, and why. Do nothing.")
@click.option(
    "--locked",
    is_flag=True,
    help="Make and check the Bundles of toolkit.lock, with no search. Fail if it is out of date.",
)
@click.option(
    "--update",
    multiple=True,
    metavar="NAME",
    help="Take this model's newest revision, and tune it again. `image` takes the image's "
    "newest packages. Can be repeated.",
)
@click.option(
    "--require-gate",
    is_flag=True,
    help="Fail if the accuracy of a changed model cannot be measured on this machine.",
)
@click.option(
    "--image/--no-image", default=True, help="Whether to build the project's image. Default: yes."
)
@click.option(
    "--tag", "tags", multiple=True, metavar="REF", help="A name for the image, in place of its own."
)
@click.option("--push", is_flag=True, help="Push the image to the registry that its tags name.")
@json_option
def command(project: str | None, as_json: bool, **arguments: Any) -> None:
    """Bring a project up to date: get, tune, gate and build.

    PROJECT is a toolkit.toml or its folder, by default the current one. Only what has changed is
    done, and toolkit.lock records the results.
    """
    from toolkit.commands.apply import apply

    result = apply(project, **arguments)
    if as_json:
        print_json(result.to_json())
        return
    for line in _lines(result):
        print_text(line)


def _lines(result: "ApplyResult") -> Iterator[str]:
    def headline(name: str, action: str, reasons: tuple[str, ...]) -> str:
        why = f" ({'; '.join(reasons)})" if reasons else ""
        return f"{name}: {_WORDS[action][result.dry_run]}{why}."

    for model in result.models:
        yield headline(model.name, model.action, model.reasons)
        for bundle in model.bundles:
            yield from _bundle_lines(bundle, is_remade=model.action == "remake")
    if image := result.image:
        yield headline("The image", image.action, image.reasons)
        if built := image.build:
            yield f"  {', '.join(built['tags'])}{' (pushed)' if built['pushed'] else ''}"
    if not result.changed:
        yield "There is nothing to do."
    elif result.lock_changed:
        yield f"{'Would write' if result.dry_run else 'Wrote'} {result.lock}."


def _bundle_lines(bundle: "AppliedBundle", *, is_remade: bool) -> Iterator[str]:
    targets = f" for {', '.join(bundle.targets)}" if bundle.targets else ""
    same = ", bit-identical to the locked one" if is_remade and bundle.identical else ""
    yield f"  {bundle.variant} on {bundle.backend}{targets}{same}"
    if bundle.gate == "unchanged":
        yield "  It is the model as it came, so no accuracy is lost."
    elif bundle.accuracy:
        yield f"  {'Passed' if bundle.gate == 'passed' else 'Locked'}: {bundle.accuracy}"
    elif bundle.gate:
        yield "  Its accuracy was not measured."
    yield from (f"  {note}" for note in bundle.notes)
    if bundle.path:
        yield f"  {bundle.path}"
