"""Rendering the files in `templates/`. Users' text goes through one of these filters."""

import re
import shlex
from typing import Any

from toolkit.bundle import BundleInfo
from toolkit.files import shipped_folder


def comment(text: str) -> str:
    """Put `text` on one line, without a final backslash that would join the next line to it."""
    return "".join(c if c.isprintable() else " " for c in text).rstrip("\\ ")


def quoted(text: str) -> str:
    """Quote `text` as one value of a Dockerfile's ENV or LABEL, so that nothing is expanded."""
    line = "".join(c if c.isprintable() else " " for c in text)
    return '"' + re.sub(r'([\\"$])', r"\\\1", line) + '"'


def render(template: str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped_folder("templates")),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"comment": comment, "quoted": quoted, "shell": shlex.join}
    return environment.get_template(f"{template}.j2").render(values)


def bundle_options(info: BundleInfo) -> list[str]:
    """Return the options that make a command use a Bundle unchanged."""
    trusted = {"--trust-pickle": info.is_pickled, "--trust-code": info.processor}
    return [
        f"--variant={info.variant}",
        *(flag for flag, is_needed in trusted.items() if is_needed),
    ]


def bundle_extras(info: BundleInfo) -> dict[str, str]:
    """Render the scripts and the readme that are written beside an exported Bundle."""
    names = ("README.txt", "run_bench.sh", "run_eval.sh")
    return {name: render(name, info=info, options=bundle_options(info)) for name in names}
