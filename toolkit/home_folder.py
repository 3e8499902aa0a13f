"""Where toolkit keeps its state."""

import os
from pathlib import Path


def home() -> Path:
    """Return the folder that holds all of toolkit's state."""
    if chosen := os.environ.get("TOOLKIT_HOME"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("cpu-inference-toolkit")
