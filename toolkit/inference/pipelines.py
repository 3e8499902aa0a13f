"""`toolkit.pipeline`."""

import os
from collections.abc import Iterable, Iterator, Sized
from dataclasses import fields, replace
from typing import Any, Self

from toolkit.data import Columns
from toolkit.errors import InputError
from toolkit.inference.call_forms import FORMS, Call, Given
from toolkit.inference.model import Model, load
from toolkit.inference.reporting import advancing, as_value_errors, bar, warning_the_caller
from toolkit.models.resolve import ModelName, ModelOptions
from toolkit.models.sources.estimators import Estimator
from toolkit.tasks import TASKS, task_name, task_of
from toolkit.tasks.arrays import unknown_task
from toolkit.tasks.engine import Engine

_COLUMNS = ("text_column", "text_pair_column")
# What any call takes, beside its task's options. There are no workers to number.
_GENERAL = ("batch_size", "num_workers", "progress", *_COLUMNS)
_FOR_LOAD = (
    "threads",
    "calibration",
    "prune",
    "prune_by",
    "recipe",
    *(f.name for f in fields(ModelOptions)),
)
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

    def __init__(self, model: Model, defaults: Given) -> None:
        self.model, self.bundle, self._task = model, model.bundle, task_of(model.bundle)
        if self._task.name not in FORMS:
            raise unknown_task(model.bundle.info.name)
        self.task, self._forms, self._defaults = self._task.name, FORMS[self._task.name], defaults
        _task_options(self.task, defaults)
        self.labels = model.bundle.labels()

    @as_value_errors()
    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """An iterator gives an iterator, whose inputs are read as its results are."""
        call = self._forms.call(arguments, named)
        options = {**self._defaults, **named}
        results = self._results(call, options, _task_options(self.task, options))
        if not isinstance(call.source, Sized | os.PathLike) and isinstance(call.source, Iterable):
            return results
        return self._forms.whole(list(results), call, named)

    def each(self, inputs: list[Any], options: Given) -> list[Any]:
        """One result for each input, whatever their number. Only the task's own options count."""
        if general := next((name for name in options if name in _GENERAL), None):
            raise InputError(f"{general} is not an option of the task.", "Leave it out.")
        return list(self._results(Call(inputs, False), options, _task_options(self.task, options)))

    def _results(self, call: Call, options: Given, asked: Given) -> Iterator[Any]:
        columns, forms = Columns(*map(options.get, _COLUMNS)), self._forms
        with bar(bool(options.get("progress"))) as shown:
            with warning_the_caller():
                feed = forms.feed(call.source, columns, options)
            if shown is not None:
                shown.reset(feed.count)
            advance, chunks = advancing(shown), iter(feed.chunks)
            while True:
                engine = Engine(
                    self.bundle.info, self.model, advance, most_rows=options.get("batch_size")
                )
                with warning_the_caller(), engine:
                    if (chunk := next(chunks, None)) is None:
                        return
                    found = self._task.predict(engine, replace(chunk, options=asked))
                for text, own in zip(chunk.inputs, found, strict=True):
                    yield forms.shaped(text, own, options)

    def predict(self, inputs: Any) -> Any:
        """As scikit-learn would call it."""
        return self(inputs)

    transform = predict

    def close(self) -> None:
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pipeline {self.task} with {self.model!r}>"


def _task_options(task: str, options: Given) -> Given:
    size = options.get("batch_size")
    if size is not None and not (isinstance(size, int) and size >= 1):
        raise InputError(f"batch_size cannot be {size!r}.", "Use a whole number from 1 up.")
    asked = FORMS[task].task_options({k: v for k, v in options.items() if k not in _GENERAL})
    # Dumped, as an iterator of labels can be read only once.
    return TASKS[task].options.of(asked).model_dump(exclude_unset=True)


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
    """`model` is any MODEL, by default the zoo's for the task; with no `task`, it has its own.

    `onnx=False` runs torch. Options of `load` go to that, and the rest are defaults for each call.
    """
    task = None if task is None else task_name(task)
    if model is None and task is None:
        raise InputError(
            "A pipeline needs a task or a model.", f"The tasks are {', '.join(TASKS)}."
        )
    model = FORMS[str(task)].default_model if model is None else model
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
    # As a call's option, max_length changes no Bundle.
    loading = {
        name: options.pop(name) for name in _FOR_LOAD if name in options and name != "max_length"
    }
    if task:
        _task_options(task, options)
    if isinstance(model, Model):
        if loading or variant or backend or task not in (None, model.bundle.info.task):
            raise InputError("A loaded model has its task and settings.", "Give them to `load`.")
        return Pipeline(model, options)
    loading |= _tokenizer_option(tokenizer, model)
    backend = backend or (None if onnx else "torch")
    return Pipeline(load(model, variant=variant, backend=backend, task=task, **loading), options)


def _tokenizer_option(tokenizer: Any, model: ModelName) -> Given:
    name = getattr(tokenizer, "name_or_path", tokenizer)
    if name is None or str(name) == str(model):
        return {}
    if isinstance(tokenizer, str | os.PathLike) and os.path.exists(tokenizer):  # noqa: PTH110
        return {"preprocess": tokenizer}
    raise InputError(
        f"The tokenizer {str(name)[:80]!r} is not the model's own.",
        "Leave it out, or give the path of a tokenizer.json.",
    )
