"""Finding the model for a route whose path names none."""

from collections.abc import Sequence

from toolkit.errors import InputError
from toolkit.serving.catalog import Catalog
from toolkit.serving.errors import Unavailable
from toolkit.serving.served_model import ServedModel

_KINDS = {
    "feature-extraction": "an embedding model",
    "reranking": "a reranker",
    "text-generation": "a language model",
    "text2text-generation": "an encoder-decoder model",
    "automatic-speech-recognition": "a model for speech",
}


def model_for(
    catalog: Catalog, name: str | None, *tasks: str, default: str | None = None
) -> ServedModel:
    """Return the model that a request names, or else the only one that can do one of `tasks`."""
    if not (name := name or default):
        served = list(catalog)
        names = list(dict.fromkeys(m.name for m in served if any(map(m.task.can_do, tasks))))
        if names[1:]:
            raise InputError(
                f"Several models suit this route: {', '.join(names[:20])}.",
                'Name one with "model" in the body, or with ?model=NAME.',
            )
        if not (names or catalog.is_ready):
            raise Unavailable("The server is starting or stopping.", "Try again later.")
        if not served:
            raise InputError("No model is served.", "Load one.")
        name = names[0] if names else served[0].name
    if not any(map((model := catalog.find(name)).task.can_do, tasks)):
        raise unsuited(model, tasks)
    return model


def unsuited(model: ServedModel, tasks: Sequence[str]) -> InputError:
    needed = " or ".join(_KINDS[own] for own in tasks if own in _KINDS)
    does = f"does {model.info.task}" if model.info.task else "has no known task"
    return InputError(
        f"This route needs {needed}, and {model.name} {does}.",
        f"Call /v1/models/{model.name}:predict, or serve a model with --task {tasks[0]}.",
    )
