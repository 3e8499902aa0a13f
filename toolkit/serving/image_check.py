"""The program that `toolkit build` runs in a finished image, to see that a model starts there.

    python -m toolkit.serving.image_check FOLDER CHOICE

CHOICE is the JSON of a Choice. It prints one line of JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

from toolkit.backends import BACKENDS
from toolkit.bundle.info import INFO_FILE, PROCESSOR_FILE, BundleInfo
from toolkit.errors import unexpected
from toolkit.hardware import detect
from toolkit.models.choices import Choice


def check(folder: str, choice: Choice) -> dict[str, Any]:
    """Serve a Bundle, whose first worker compares it with its reference outputs."""
    if BACKENDS[choice.backend].has_exact_int8:
        # On a CPU without VNNI, it runs 8-bit weights on slower kernels that cannot overflow.
        choice = choice.model_copy(update={"needs_any": ()})
    if lacking := choice.lacking(detect()):
        return {"lacking": lacking}
    try:
        from toolkit.processors.own_code import OwnProcessor
        from toolkit.serving.server import Server

        # A server would load the user's own code only for its first request.
        info = BundleInfo.model_validate_json(Path(folder, INFO_FILE).read_bytes())
        if info.processor:
            OwnProcessor(Path(folder, PROCESSOR_FILE), info.processor)
        ports: dict[str, Any] = {"host": "127.0.0.1", "http_port": 0, "grpc_port": 0}
        trusted: dict[str, Any] = {"trust_pickle": True, "trust_code": True}
        Server(folder, backend=choice.backend, instances=1, **ports, **trusted).close()
    except Exception as error:
        return {"error": unexpected(error).message}
    return {}


if __name__ == "__main__":
    print(json.dumps({"check": check(sys.argv[1], Choice.model_validate_json(sys.argv[2]))}))
