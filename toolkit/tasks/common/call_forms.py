"""How a task's pipeline is called, and the shape of what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from toolkit.errors import InputError

Keywords = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """The inputs of one call of a pipeline."""

    source: Any
    # Whether the caller gave one input, which `source` holds in a list.
    is_single: bool


class CallForms:
    """By default a pipeline takes one input or a list, and returns each prediction as it is.

    The built-in tasks override these methods to match transformers' pipelines.
    """

    # The zoo entry that `pipeline(task)` loads when it is given no model.
    default_model: ClassVar[str | None] = None
    # The keywords under which the inputs may be given.
    input_names: ClassVar[tuple[str, ...]] = ("inputs",)
    # Options that transformers once had under other names.
    renamed: ClassVar[dict[str, str]] = {}
    # Options that only the pipeline or the processor reads.
    own_options: ClassVar[tuple[str, ...]] = ()

    def parse(
        self, arguments: tuple[Any, ...], keywords: Keywords, is_one_input: Callable[[Any], bool]
    ) -> Call:
        """Find the inputs of a call, and remove them from `keywords` if they are there."""
        arguments += tuple(keywords.pop(name) for name in self.input_names if name in keywords)
        if len(arguments) != 1:
            raise InputError(
                f"The pipeline takes one input or one list, and was given {len(arguments)}.",
                "Put several inputs in a list.",
            )
        (given,) = arguments
        return Call([given], True) if is_one_input(given) else Call(given, False)

    def task_options(self, options: Keywords) -> Keywords:
        """Translate a pipeline's options into the task's."""
        given = {self.renamed.get(name, name): value for name, value in options.items()}
        return {k: v for k, v in given.items() if v is not None and k not in self.own_options}

    def result(self, given: Any, prediction: dict[str, Any], options: Keywords) -> Any:
        """Return what the pipeline gives for one input."""
        return prediction

    def as_json(self, result: Any) -> Any:
        """Return a result in a form that a server can send."""
        return result

    def results(self, results: list[Any], call: Call, keywords: Keywords) -> Any:
        """Return what a call gives. `keywords` has its own options, without the defaults."""
        return results[0] if call.is_single else results

    def predict(self, pipeline: Callable[..., Any], inputs: Any, options: Keywords) -> Any:
        """Return what the pipeline's `predict` gives."""
        return pipeline(inputs, **options)

    def rank(
        self, pipeline: Callable[..., Any], query: str, documents: Sequence[str], options: Keywords
    ) -> list[dict[str, Any]]:
        """Return each document's `corpus_id` and `score`, best first."""
        raise InputError("Only a reranker ranks documents.", 'Use pipeline("reranking", ...).')
