"""Pooling tokens' states into a sentence embedding, as sentence-transformers does."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.bundle import Pooling

# The file that holds a checkpoint's pooling settings.
POOLING_PATTERN = "*Pooling/config.json"

# Where several modes are set, their results are concatenated in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_MODES: dict[str, Any] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / math.sqrt(len(states)),
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}


def pool(states: NDArray[Any], pooling: Pooling) -> NDArray[np.float32]:
    joined = np.concatenate([_MODES[mode](states) for mode in pooling.modes]).astype(np.float32)
    return normalize(joined) if pooling.normalize else joined


def normalize(vector: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))


def read_pooling(checkpoint: Path) -> Pooling:
    """Read a checkpoint's pooling settings. With none, it takes the mean of the tokens."""
    steps = [module["type"].rsplit(".", 1)[-1] for module in _read(checkpoint / "modules.json")]
    file = min(checkpoint.glob(POOLING_PATTERN), default=None)
    config = _read(file) if file else {}
    modes = config.get("pooling_mode") or [mode for k, mode in _FLAGS.items() if config.get(k)]
    others = [
        f"a {own} step" for own in steps if own not in ("Transformer", "Pooling", "Normalize")
    ]
    if "Pooling" in steps and not file:
        others.append("its Pooling folder")
    encoder = _read(checkpoint / "sentence_bert_config.json")
    return Pooling(
        modes=[modes] if isinstance(modes, str) else modes or ["mean"],  # type: ignore[arg-type]
        normalize="Normalize" in steps,
        max_length=encoder.get("max_seq_length"),
        lower_case=bool(encoder.get("do_lower_case")),
        unsupported=next(iter(others), None),
    )


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}
