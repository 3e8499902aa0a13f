"""Finding out whether prompt lookup pays on the user's text."""

import time
from dataclasses import replace

from toolkit.backends import BACKENDS, Settings
from toolkit.backends.checks.loading import blaming_the_model, open_unchecked
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.processors.runner import BatchRunner
from toolkit.results.statistics import Estimate, paired_ratio
from toolkit.tasks import task_of

LOOKUP_OPTION, LOOKUP_TOKENS = "prompt_lookup_num_tokens", 8


def lookup_speedup(bundle: Bundle, backend: str, threads: int, prompts: Examples) -> Estimate:
    """Answer each prompt without and with lookup, in a worker, and compare the times."""
    task, seconds = task_of(bundle), {0: list[float](), LOOKUP_TOKENS: list[float]()}
    settings = Settings(threads, reuses_prefixes=False)
    with blaming_the_model(f"run {bundle.info.name} on {backend}"):
        sessions = {own: open_unchecked(bundle, BACKENDS[backend], settings) for own in seconds}
        # The first call of each also loads the model, and is not counted.
        for row in (0, *range(len(prompts))):
            for drafts, session in sessions.items():
                options = {**prompts.options, LOOKUP_OPTION: drafts}
                began = time.perf_counter()
                task.predict(
                    BatchRunner(bundle.info, session), replace(prompts.take([row]), options=options)
                )
                seconds[drafts].append(time.perf_counter() - began)
    return paired_ratio(seconds[0][1:], seconds[LOOKUP_TOKENS][1:])


def with_lookup(bundle: Bundle) -> Bundle:
    info = bundle.info
    assert info.generation
    defaults = {**info.generation.defaults, LOOKUP_OPTION: LOOKUP_TOKENS}
    generation = info.generation.model_copy(update={"defaults": defaults})
    return Bundle(bundle.path, info.model_copy(update={"generation": generation}))
