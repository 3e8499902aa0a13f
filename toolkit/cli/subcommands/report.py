import click

from toolkit import progress
from toolkit.cli.output import printable


@click.command("report")
@click.argument("results", nargs=-1, required=True, type=click.Path(), metavar="RESULT...")
@click.option(
    "--output",
    type=click.Path(),
    metavar="FILE",
    help="An .html, .md, .csv or .png. By default, Markdown on stdout.",
)
def command(results: tuple[str, ...], output: str | None) -> None:
    """Turn saved Results into a page with charts.

    A RESULT is a file of what bench, eval or tune printed with --json.
    """
    from toolkit.commands.report import write_report

    summary = write_report(results, output)
    if output:
        progress.note(f"Wrote {output}.")
    else:
        click.echo(printable(summary), nl=False)
