"""Write `dockerfiles/`. A test fails when they are out of date.

python scripts/render_dockerfiles.py
"""

from pathlib import Path

import toolkit
from toolkit.deploy.dockerfile import DEFAULT_BASE_IMAGE

FOLDER = Path(__file__).parents[1] / "dockerfiles"
TARGETS = {"zen3": "zen3", "zen4": "zen4", "intel-amx": "sapphirerapids", "arm": "neoverse_n1"}


def rendered() -> dict[str, str]:
    return {
        f"{name}.Dockerfile": toolkit.dockerfile(
            backend="onnxruntime", target=target, base_image=DEFAULT_BASE_IMAGE
        )
        for name, target in TARGETS.items()
    }


if __name__ == "__main__":
    for name, text in rendered().items():
        (FOLDER / name).write_text(text)
