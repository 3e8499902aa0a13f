"""`toolkit run`: a task's predictions for inputs of any number, on all cores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit import progress
from toolkit.backends import Backend
from toolkit.data import Columns, Examples
from toolkit.data.bad_rows import in_source_order
from toolkit.data.examples import BadRow
from toolkit.errors import InputError
from toolkit.files import using_home
from toolkit.hardware import detect
from toolkit.inference.kept_columns import check_kept_columns, column_names, with_kept_columns
from toolkit.inference.model import Model, shares_one_session, threads_allowed
from toolkit.inference.outputs import check_text_output
from toolkit.inference.pictures import Pictures
from toolkit.inference.prediction_tables import Unanswered
from toolkit.inference.transcripts import SUBTITLE_SUFFIXES
from toolkit.models.prepare import prepare_with_backend
from toolkit.models.recipes import recipes_from
from toolkit.models.resolve import resolve
from toolkit.models.spec import ModelName, ModelSpec
from toolkit.models.tuned import TunedSettings, tuned_settings
from toolkit.processors.runner import BatchRunner
from toolkit.processors.text import LiteralText
from toolkit.tasks import Prediction, Task, task_of

# With fewer inputs for each core, cores would stand idle while the last batches finish.
_MIN_INPUTS_PER_CORE = 64


@contextmanager
def run(
    model: ModelName,
    inputs: Sequence[str],
    task_options: Mapping[str, Any],
    *,
    variant: str | None,
    backend: str | None,
    keep_columns: str | Sequence[str] | None = None,
    text: bool = False,
    draw: str | Path | None = None,
    masks: str | Path | None = None,
    output_suffix: str = "",
    on_text: Callable[[str], None] | None = None,
    **other_options: Any,
) -> Iterator[tuple[type[Task], Iterator[list[Prediction]]]]:
    """Give the model's task, and its predictions a chunk at a time, in the inputs' order.

    `keep_columns` names the input's columns to carry into each prediction, or is "all". With
    `text`, each input is a text, even if a file has that name. `draw` and `masks` are folders to
    save pictures in. `output_suffix` is that of the file which the predictions are for. If there
    is just one prompt, `on_text` gets its answer a piece at a time.
    """
    with using_home():
        columns = other_options.get("columns") or Columns()
        recipe = recipes_from(other_options, [variant], detect())[variant]
        origin = resolve(ModelSpec(model=model, **other_options).for_inputs(*inputs[:1]))
        task_type = origin.task_type()
        processor_type = task_type.processor_type
        task_type.options.of(asked := {**task_type.run_options, **task_options})
        columns = task_type.columns_for(columns, asked)
        if output_suffix in SUBTITLE_SUFFIXES:
            asked["return_timestamps"] = True
        if text and not processor_type.tokenizes:
            raise InputError(f"{task_type.name} reads no texts.", "Leave out --text.")
        inputs = list(map(LiteralText, inputs)) if text else inputs
        with progress.step("Reading the inputs"):
            keep = column_names(keep_columns)
            feed = processor_type.from_arguments(inputs, replace(columns, keep=keep))
            chunks = (
                replace(chunk, options=asked) for chunk in check_kept_columns(feed.chunks, keep)
            )
            check_text_output(output_suffix, task_type, feed.count)
            task_type.check_examples(first := next(chunks))
        pictures = Pictures(Path(draw) if draw else None, Path(masks) if masks else None)
        pictures.check(task_type, first)
        origin.check_conversion(first, [backend])
        bundle, runtime = prepare_with_backend(origin, recipe, backend)
        info, task = bundle.info, task_of(bundle)
        tuned, cores = tuned_settings(info, recipe.machine), threads_allowed(recipe.machine)
        threads, calls = _threads_and_calls(task, runtime, tuned, cores, first, feed.count or 0)
        if (columns.text or columns.text_pair) and not processor_type.tokenizes:
            progress.warn(f"{info.name} reads no texts, so the columns of texts are not used.")
        is_streamed = on_text and info.generation and processor_type.tokenizes and feed.count == 1

        def stream(_: int, piece: str) -> bool:
            assert on_text
            on_text(piece)
            return False

        # A progress bar would be drawn over the answer.
        step = progress.step(f"Running {info.name} ({info.variant})", feed.count)
        with (
            nullcontext() if is_streamed else step as advance,
            Model(bundle, runtime, threads, tuned, cores=threads * calls) as loaded,
            BatchRunner(
                info,
                loaded.task_session,
                advance,
                parallel_calls=calls,
                keeps_outputs=True,
                on_text=stream if is_streamed else None,
            ) as runner,
        ):
            every: Iterator[Examples] = chain([first], chunks)
            if skips := columns.skip_bad_rows:
                every = task.processor.without_bad_rows(every)
            predictions = (_predict(loaded, task, runner, own, skips, pictures) for own in every)
            yield type(task), task.finish_run(predictions, asked)


def _predict(
    model: Model, task: Task, runner: BatchRunner, chunk: Examples, skips: bool, pictures: Pictures
) -> list[Prediction]:
    """Return the task's predictions, each with its input and any kept columns."""
    predictions = model.predict(task, runner, chunk)
    pictures.save(task, chunk, predictions)
    pairs = [{"pair": pair} for pair in chunk.pairs] if chunk.pairs else [{}] * len(chunk)
    rows = zip(task.processor.display_inputs(chunk), pairs, predictions, strict=True)
    whole = [{"input": shown, **pair, **prediction} for shown, pair, prediction in rows]
    if skips:
        whole = [{**row, "error": None} for row in whole]

    def unanswered(row: BadRow) -> Prediction:
        blank = {**dict.fromkeys(whole[0]), "input": row.place, "error": row.message}
        return Unanswered(with_kept_columns(blank, row.kept or {}))

    answered: list[Prediction] = (
        list(map(with_kept_columns, whole, chunk.kept)) if chunk.kept else whole
    )
    return in_source_order(answered, chunk, unanswered) if skips else answered


def _threads_and_calls(
    task: Task,
    runtime: Backend,
    tuned: TunedSettings | None,
    cores: int,
    first: Examples,
    count: int,
) -> tuple[int, int]:
    """Choose the model's threads, and how many batches it runs at once.

    One core for each batch wastes least, since no thread waits for another.
    """
    is_enough = count >= _MIN_INPUTS_PER_CORE * cores or task.keeps_cores_busy(first, cores)
    if is_enough and task.processor.runs_batches_in_parallel:
        if shares_one_session(runtime):
            return 1, cores
        if tuned and tuned.threads * 2 <= cores:
            return tuned.threads, min(tuned.instances, cores // tuned.threads)
    return min(cores, tuned.threads * tuned.instances) if tuned else cores, 1
