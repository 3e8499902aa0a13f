"""A shortlist of output tokens, which lets CTranslate2 compute only a part of the output layer.

A translation uses the tokens of one language and those of its own source text. This runs in the
ctranslate2 build.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.backends.engines.ctranslate2 import BACKEND, SHORTLIST_FILE, read_vocabulary
from toolkit.bundle import Bundle
from toolkit.data.tables import in_chunks
from toolkit.hardware import default_threads, detect

# At this temperature, a token that the samples never use still ranks by how near it came.
_TEMPERATURE = 3.0
_BATCH, _MAX_STEPS = 16, 64


def ranked_tokens(bundle: Bundle, prompts: Sequence[Sequence[int]]) -> list[int]:
    """Return all the token ids, with those first that the answers to these prompts favour most."""
    tokens, threads = read_vocabulary(bundle.model_path), default_threads(detect())
    engine = BACKEND.import_runtime().Translator(  # type: ignore[attr-defined]
        str(bundle.model_path), inter_threads=threads, intra_threads=1
    )
    weights = np.zeros(len(tokens))
    for chunk in in_chunks(sorted(prompts, key=len), _BATCH * min(threads, 4)):
        for result in engine.translate_batch(
            [[tokens[token] for token in prompt] for prompt in chunk],
            max_batch_size=_BATCH,
            beam_size=1,
            max_decoding_length=_MAX_STEPS,
            return_logits_vocab=True,
        ):
            for logits in map(np.array, result.logits[0]):
                weights += np.exp((logits - logits.max()) / _TEMPERATURE)[: len(tokens)]
    return [int(token) for token in np.argsort(-weights, kind="stable")]


def write_shortlist(folder: Path, kept: Sequence[int]) -> None:
    """Write the engine's vocabulary map, which also allows every token of a source text."""
    tokens = read_vocabulary(folder)
    writable = [own for own in tokens if own.split() == [own]]
    always = " ".join(sorted({tokens[token] for token in kept}.intersection(writable)))
    lines = [f"\t{always}", *(f"{own}\t{own}" for own in writable)]
    (folder / SHORTLIST_FILE).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
