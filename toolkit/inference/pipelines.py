"""`toolkit.pipeline`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import fields, replace
from typing import Any, Self

from toolkit.data import Columns, Examples
from toolkit.data.bad_rows import in_source_order
from toolkit.errors import InputError
from toolkit.inference.model import Model, load
from toolkit.inference.reporting import advancing, as_value_errors, bar, warning_the_caller
from toolkit.models.recipes import step_options
from toolkit.models.sources.estimators import Estimator
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.processors.base import unknown_task
from toolkit.processors.runner import BatchRunner
from toolkit.tasks import TASKS, Prediction, Task, options_in_name, task_name, task_of
from toolkit.tasks.common.call_forms import Call, Keywords
from toolkit.tasks.common.pooling import EmbeddingOptions

_COLUMNS = ("text_column", "text_pair_column")
_READING = ("sheet", "header", "skip_bad_rows")
# What any call takes, beside its task's options. `num_workers` is accepted and has no effect.
_GENERAL = ("batch_size", "num_workers", "progress", *_COLUMNS, *_READING)
# transformers' options that change nothing here, and the values for which that is so.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "device": ("cpu", "-1"),
    "device_map": ("cpu", "auto"),
    "framework": ("pt",),
    "use_fast": ("True", "False"),
    "trust_remote_code": ("False",),
    "dtype": ("auto", "float32", "torch.float32"),
    "torch_dtype": ("auto", "float32", "torch.float32"),
    "model_kwargs": ("{}",),
    "token": ("True",),
    "config": (),
}
_INSTEAD = {"token": "Set HF_TOKEN.", "dtype": "Use variant=.", "torch_dtype": "Use variant=."}


class Pipeline:
    """Call it as transformers' pipeline of the same task. Threads may share it."""

    def __init__(self, model: Model, defaults: Keywords) -> None:
        self.model, self.bundle, self._task = model, model.bundle, task_of(model.bundle)
        if model.bundle.info.task is None:
            raise unknown_task(model.bundle.info.name)
        self.task, self._forms, self._defaults = self._task.name, self._task.call_forms, defaults
        self._task.processor.check()
        _task_options(self._task, defaults)
        self.labels = model.bundle.labels()
        # A server sets this, to count and audit a cascade's stages.
        self.on_predictions: Callable[[Examples, list[Prediction]], None] | None = None

    @as_value_errors()
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Given an iterator, return an iterator, which reads inputs only as results are needed."""
        with warning_the_caller():
            call = self._forms.parse(arguments, named, self._task.processor.is_one_input)
        options = {**self._defaults, **named}
        results = self._results(call, options, _task_options(self._task, options))
        if not isinstance(call.source, Sized | os.PathLike) and isinstance(call.source, Iterable):
            return results
        return self._forms.results(list(results), call, named)

    def each(self, inputs: list[Any], options: Keywords) -> list[Any]:
        """Return each input's result as a server sends it. It takes only the task's own options."""
        if general := next((name for name in options if name in _GENERAL), None):
            raise InputError(f"{general} is not an option of the task.", "Leave it out.")
        results = self._results(Call(inputs, False), options, _task_options(self._task, options))
        return list(map(self._forms.as_json, results))

    def _results(self, call: Call, options: Keywords, asked: Keywords) -> Iterator[Any]:
        reading = {name: options[name] for name in _READING if name in options}
        columns, forms = Columns(*map(options.get, _COLUMNS), **reading), self._forms
        columns = self._task.columns_for(columns, asked)
        with bar(bool(options.get("progress"))) as shown:
            with warning_the_caller():
                feed = self._task.processor.from_memory(call.source, columns, options)
            if shown is not None:
                shown.reset(feed.count)
            advance, chunks = advancing(shown), iter(feed.chunks)
            if columns.skip_bad_rows:
                chunks = self._task.processor.without_bad_rows(chunks)
            while True:
                with warning_the_caller():
                    if (chunk := next(chunks, None)) is None:
                        return
                    most = self.model.parallel_calls
                    calls = most if self._task.keeps_cores_busy(chunk, most) else 1
                    with BatchRunner(
                        self.bundle.info,
                        (self.model.side_by_side() if calls > 1 else self.model).task_session,
                        advance,
                        max_rows=options.get("batch_size"),
                        parallel_calls=calls,
                    ) as runner:
                        chunk = replace(chunk, options=asked)
                        found = self.model.predict(self._task, runner, chunk)
                if self.on_predictions:
                    self.on_predictions(chunk, found)
                pairs = zip(chunk.inputs, found, strict=True)
                results = [_with_stage(forms.result(x, own, options), own) for x, own in pairs]
                yield from in_source_order(results, chunk, lambda _: None)

    @as_value_errors()
    def predict(self, inputs: Any, **options: Any) -> Any:
        """Call the pipeline as scikit-learn does. A reranker returns an array of scores."""
        return self._forms.predict(self, inputs, options)

    transform = predict

    @as_value_errors()
    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Return a reranker's `corpus_id` and `score` for the best documents, best first."""
        if top_k is not None and not (isinstance(top_k, int) and top_k >= 1):
            raise InputError(f"top_k cannot be {top_k!r}.", "Use a whole number from 1 up.")
        texts = documents if isinstance(documents, str) else list(documents)
        best = self._forms.rank(self, query, texts, {"min_rescored": top_k, **options})[:top_k]
        return [
            own | {"text": texts[own["corpus_id"]]} if return_documents else own for own in best
        ]

    def close(self) -> None:
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pipeline {self.task} with {self.model!r}>"


def _with_stage(result: Any, prediction: Prediction) -> Any:
    """Say in a result, or in each of its ranked classes, which stage of a cascade gave it."""
    if "stage" not in prediction:
        return result
    stage = {"stage": prediction["stage"]}
    return [own | stage for own in result] if isinstance(result, list) else result | stage


def _task_options(task: Task | type[Task], options: Keywords) -> Keywords:
    size = options.get("batch_size")
    if size is not None and not (isinstance(size, int) and size >= 1):
        raise InputError(f"batch_size cannot be {size!r}.", "Use a whole number from 1 up.")
    asked = task.call_forms.task_options({k: v for k, v in options.items() if k not in _GENERAL})
    # This also turns an iterator of labels, which can be read only once, into a tuple.
    return task.options.validated(asked)


@as_value_errors()
def pipeline(
    task: str | None = None,
    model: ModelName | Model | None = None,
    *,
    variant: str | None = None,
    backend: str | None = None,
    onnx: bool = True,
    tokenizer: Any = None,
    **options: Any,
) -> Pipeline:
    """Load a model as a pipeline. Either `task` or `model` may be left out, but not both.

    `model` defaults to the zoo's model for the task, and `onnx=False` runs it on torch. The options
    of `load` are passed to it, and the rest become defaults for each call.
    """
    options = options_in_name(task or "") | options
    task = None if task is None else task_name(task)
    if model is None and task is None:
        raise InputError(
            "A pipeline needs a task or a model.", f"The tasks are {', '.join(TASKS)}."
        )
    model = TASKS[str(task)].call_forms.default_model if model is None else model
    if model is None:
        raise InputError(f"The zoo has no default model for {task}.", "Give `model` too.")
    if not isinstance(model, str | os.PathLike | Model | Estimator):
        raise InputError(
            f"A {type(model).__name__} is not a model's name or path.",
            "Save it with save_pretrained, together with its tokenizer, and give the folder.",
        )
    for name, values in _HARMLESS.items():
        value = options.pop(name, None)
        if value is not None and str(value) not in values and value != model:
            shown = name if name == "token" else f"{name}={value!r}"
            raise InputError(f"toolkit does not take {shown}.", _INSTEAD.get(name, "Leave it out."))
    # As the options of a call, these change no Bundle.
    for_calls = {"max_length", *EmbeddingOptions.model_fields}
    for_load = {"threads", *step_options(), *(f.name for f in fields(ModelSpec))} - for_calls
    loading = {name: options.pop(name) for name in for_load & options.keys()}
    if task:
        _task_options(TASKS[task], options)
    if isinstance(model, Model):
        if loading or variant or backend or task not in (None, model.bundle.info.task):
            raise InputError("A loaded model has its task and settings.", "Give them to `load`.")
        return Pipeline(model, options)
    loading |= _tokenizer_option(tokenizer, model)
    backend = backend or (None if onnx else "torch")
    return Pipeline(load(model, variant=variant, backend=backend, task=task, **loading), options)


def _tokenizer_option(tokenizer: Any, model: ModelName) -> Keywords:
    name = getattr(tokenizer, "name_or_path", tokenizer)
    if name is None or str(name) == str(model):
        return {}
    if isinstance(tokenizer, str | os.PathLike) and os.path.exists(tokenizer):  # noqa: PTH110
        return {"preprocess": tokenizer}
    raise InputError(
        f"The tokenizer {str(name)[:80]!r} is not the model's own.",
        "Leave it out, or give the path of a tokenizer.json.",
    )
