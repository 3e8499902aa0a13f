"""Reading how a sentence-transformers folder makes its embedding."""

import json
from pathlib import Path
from typing import Any

from toolkit.bundle import Pooling

# Beside the checkpoint's own files.
POOLING_PATTERN = "*Pooling/config.json"

# In the order in which several are joined.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def read_pooling(checkpoint: Path) -> Pooling:
    """A model that says nothing has the mean of its tokens, as in sentence-transformers."""
    steps = [module["type"].rsplit(".", 1)[-1] for module in _read(checkpoint / "modules.json")]
    file = min(checkpoint.glob(POOLING_PATTERN), default=None)
    config = _read(file) if file else {}
    modes = config.get("pooling_mode") or [mode for k, mode in _FLAGS.items() if config.get(k)]
    others = [
        f"a {own} step" for own in steps if own not in ("Transformer", "Pooling", "Normalize")
    ]
    others += ["its Pooling folder"] * ("Pooling" in steps and not file)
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
