"""`toolkit clean`."""

import click

from toolkit.cli.options import json_option
from toolkit.cli.output import human_size, print_json, print_text
from toolkit.cli.parameter_types import Duration
from toolkit.errors import InputError

_MAX_LINES = 40


@click.command("clean")
@click.argument("names", nargs=-1, metavar="[MODEL]...")
@click.option(
    "--older-than",
    type=Duration(),
    help="Delete only the Bundles and downloads that were last used longer ago, such as 30d.",
)
@click.option("--models", is_flag=True, help="Delete only downloads and stored Bundles.")
@click.option("--builds", is_flag=True, help="Delete only the installed framework builds.")
@click.option("--dry-run", is_flag=True, help="Show what would be deleted, and delete nothing.")
@json_option
def command(
    names: tuple[str, ...],
    older_than: float | None,
    models: bool,
    builds: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Delete downloads, stored Bundles and installed builds.

    With MODEL, only that model's Bundles and its download are deleted. `toolkit list --stored`
    shows what there is.
    """
    from toolkit.commands.clean import clean, clean_part

    kinds = [kind for kind, chosen in (("models", models), ("builds", builds)) if chosen]
    if not (names or older_than):
        removed = clean(kinds, dry_run=dry_run)
    elif builds:
        raise InputError("MODEL and --older-than are not for builds.", "Leave out --builds.")
    else:
        removed = clean_part(names, older_than, dry_run=dry_run)
    total = sum(item.size_bytes for item in removed)
    if as_json:
        paths = [{"path": str(item.path), "size_bytes": item.size_bytes} for item in removed]
        print_json({"dry_run": dry_run, "removed": paths, "size_bytes": total})
        return
    for item in removed[:_MAX_LINES]:
        print_text(f"{human_size(item.size_bytes):>7}  {item.path}")
    if rest := removed[_MAX_LINES:]:
        print_text(f"{human_size(sum(own.size_bytes for own in rest)):>7}  and {len(rest):,} more")
    verb = "Would free" if dry_run else "Freed"
    print_text(f"{verb} {human_size(total)}." if removed else "There is nothing to delete.")
