"""Keeping only a part of an encoder-decoder model's output layer, on CTranslate2."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from toolkit.backends import BACKENDS
from toolkit.backends.engines.interface import shared_length
from toolkit.bundle import Bundle, seal
from toolkit.convert.engines.shortlist import ranked_tokens, write_shortlist
from toolkit.execution.ready import run_job
from toolkit.models.store import stored

# Raise this when the same prompts would give another shortlist.
_VERSION = 1


@dataclass(frozen=True)
class Shortlists:
    """Makes shortlists of several lengths from one model's answers to typical prompts."""

    source: Bundle
    prompts: Sequence[Sequence[int]]

    @cached_property
    def _ranked(self) -> list[int]:
        title = f"Ranking the output tokens of {self.source.info.name}"
        return run_job(title, BACKENDS["ctranslate2"], ranked_tokens, self.source, self.prompts)

    def of_share(self, share: float) -> Bundle:
        """Return the model with a shortlist of this share of its tokens."""
        info, step = self.source.info, {"step": "shortlist", "share": share}
        generation = info.generation
        assert generation
        # A prompt that asks for another language starts otherwise, and gets the whole layer.
        prefix = tuple(self.prompts[0][: shared_length(self.prompts)])

        def make(folder: Path) -> Bundle:
            self.source.copy_files(folder)
            kept = self._ranked[: round(share * len(self._ranked))]
            write_shortlist(folder / info.model_file, [*kept, *generation.end_ids])
            changed = generation.model_copy(update={"shortlist_prefix": prefix})
            changes = {"generation": changed, "recipe": (*info.recipe, step), "accuracy": None}
            return seal(folder, info.model_copy(update=changes))

        key = [self.source.checksum, step, _VERSION, self.prompts]
        return stored(f"{info.name} {info.variant} shortlist", key, make)
