"""`toolkit report`: turn saved Results into a page, a summary, a table or a picture."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.benchmark.choices import as_list
from toolkit.errors import InputError
from toolkit.files import check_parents, write_atomically
from toolkit.reporting.documents import FORMS_BY_SUFFIX, as_markdown
from toolkit.reporting.findings import findings_of
from toolkit.results.saved import read_result


def write_report(results: Any | Sequence[Any], output: str | os.PathLike[str] | None = None) -> str:
    """Report on Results or their files, and return the summary in Markdown.

    The suffix of `output` picks the form that is written: .html, .md, .csv or .png.
    """
    path = None if output is None else Path(output)
    if path and (path.suffix.lower() not in FORMS_BY_SUFFIX or path.is_dir()):
        raise InputError(
            f"A report cannot be written to {path}.",
            f"Give --output a file that ends in {', '.join(FORMS_BY_SUFFIX)}.",
        )
    if not (sources := as_list(results)):
        raise InputError("There is no Result to report on.", "Save one with --json.")
    found = findings_of(list(map(read_result, sources)))
    if path:
        check_parents(path)
        files = (source for source in sources if not hasattr(source, "to_json"))
        if path.exists() and any(map(path.samefile, files)):
            raise InputError(f"{path} is one of the Results.", "Give --output another name.")
        content = FORMS_BY_SUFFIX[path.suffix.lower()](found)
        if isinstance(content, str):
            content = content.encode(errors="replace")
        write_atomically(path, content)
    return as_markdown(found)
