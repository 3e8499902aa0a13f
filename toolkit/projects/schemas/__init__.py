"""The JSON Schemas of a project's two files, for editors and other programs."""

import json
from pathlib import Path

from toolkit.projects.lock_file import Lock
from toolkit.projects.project_file import ProjectFile

FOLDER = Path(__file__).parent

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def schema_texts() -> dict[str, str]:
    """Return what each file in this folder should hold, by its name."""
    schemas = {
        "project.schema.json": ProjectFile.model_json_schema(),
        "lock.schema.json": Lock.model_json_schema(),
    }
    return {name: json.dumps(_DIALECT | own, indent=2) + "\n" for name, own in schemas.items()}
