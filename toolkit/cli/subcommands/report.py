"""`toolkit report`."""

import click

from toolkit import progress
from toolkit.cli.output import printable


@click.command("report")
@click.argument("results", nargs=-1, required=True, type=click.Path(), metavar="RESULT...")
@click.option(
    "--output",
    type=click.Path(),
    metavar="FILE",
    help="Write an .html, .md, .csv or .png file. Default: print Markdown.",
)
def command(results: tuple[str, ...], output: str | None) -> None:
    """Turn saved results into a report with charts.

    A RESULT is a file that holds the output of bench, eval or tune with --json.
    """
    from toolkit.commands.report import write_report

    summary = write_report(results, output)
    if output:
        progress.note(f"Wrote {output}.")
    else:
        click.echo(printable(summary), nl=False)
