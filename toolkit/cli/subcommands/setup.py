"""`toolkit setup`."""

from typing import TYPE_CHECKING

import click

from toolkit.cli.options import backends_option, json_option, target_option
from toolkit.cli.output import print_json, print_table, print_text
from toolkit.errors import SystemFault

if TYPE_CHECKING:
    from toolkit.commands.setup import BuildChoice


@click.command("setup")
@backends_option
@target_option
@click.option(
    "--python",
    metavar="PATH",
    help="Use this Python from now on: as it is for the builds that it has, and to create "
    "virtual environments for the others.",
)
@click.option(
    "--wheels",
    metavar="DIR",
    help="Install only from the wheels in this folder, without using the network.",
)
@click.option("--dry-run", is_flag=True, help="Show what would be installed, and install nothing.")
@json_option
def command(
    backend: list[str] | None,
    target: str | None,
    python: str | None,
    wheels: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Install and test the framework builds that suit this CPU.

    Other commands install what they need, so use this to install ahead of time or offline.
    """
    from toolkit.commands.setup import setup

    result = setup(backend or (), target=target, python=python, wheels=wheels, dry_run=dry_run)
    if as_json:
        print_json(result.to_json())
    else:
        print_text(f"Builds for {result.machine.summary()}\n")
        rows = [(b.name, _version(b), _state(b), _reason(b)) for b in result.builds]
        print_table(("build", "version", "state", "why"), rows)
    if errors := [build.error for build in result.builds if build.error]:
        raise SystemFault("\n".join(errors))


def _version(build: "BuildChoice") -> str:
    package, _, pinned = build.packages[0].partition("==")
    package, version = next(iter(build.versions.items()), (package, pinned))
    # Name the package if it is not the build's namesake: the numpy build shows onnx's version.
    return version if package.startswith(build.name) else f"{package} {version}".strip()


def _reason(build: "BuildChoice") -> str:
    if build.active is None:
        return build.reason
    return f"{build.reason} {'Active' if build.active else 'Inactive'}: {build.evidence}."


def _state(build: "BuildChoice") -> str:
    state = {"planned": "in", "present": "already there"}.get(build.status, build.status)
    return f"{state}, proven" if build.proven and not build.error else state
