"""`toolkit clean`."""

import click

from toolkit.cli.options import json_option
from toolkit.cli.output import human_size, print_json, print_text


@click.command("clean")
@click.option("--models", is_flag=True, help="Delete only downloads and stored Bundles.")
@click.option("--builds", is_flag=True, help="Delete only the installed framework builds.")
@click.option("--dry-run", is_flag=True, help="Show what would be deleted, and delete nothing.")
@json_option
def command(models: bool, builds: bool, dry_run: bool, as_json: bool) -> None:
    """Delete downloads, stored Bundles and installed builds."""
    from toolkit.commands.clean import clean

    kinds = [kind for kind, chosen in (("models", models), ("builds", builds)) if chosen]
    removed = clean(kinds, dry_run=dry_run)
    total = sum(item.size_bytes for item in removed)
    if as_json:
        paths = [{"path": str(item.path), "size_bytes": item.size_bytes} for item in removed]
        print_json({"dry_run": dry_run, "removed": paths, "size_bytes": total})
        return
    for item in removed:
        print_text(f"{human_size(item.size_bytes):>7}  {item.path}")
    verb = "Would free" if dry_run else "Freed"
    print_text(f"{verb} {human_size(total)}." if removed else "There is nothing to delete.")
