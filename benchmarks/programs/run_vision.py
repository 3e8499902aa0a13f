"""One side of `vision.py`, in its own process.

    python run_vision.py toolkit|onnxruntime|openvino|opencv MODEL SOURCE THREADS

A quantizer's model gets the processing of toolkit's float Bundle SOURCE. The plain script on OpenCV
uses none of toolkit's code.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from requests_loop import answer_requests

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

# What a user calls on some photos, and what gives the answers to score for them.
Side = tuple[Callable[[list[str]], Any], Callable[[list[str]], Any]]


def onnxruntime_call(model: str, threads: int) -> Callable[..., dict[str, Any]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model, options)
    names = [own.name for own in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def openvino_call(model: str, threads: int) -> Callable[..., dict[str, Any]]:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    return lambda inputs: {n: v for port, v in compiled(inputs).items() for n in port.names}


def with_task(kind: str, model: str, source: str, threads: int) -> Side:
    import toolkit
    from toolkit.bundle import open_bundle
    from toolkit.data import Examples
    from toolkit.processors.runner import BatchRunner
    from toolkit.tasks import task_of

    if kind == "toolkit":
        pipeline = toolkit.pipeline(model=model, trust_code=True)
        bundle, session = pipeline.bundle, pipeline.model.task_session
    else:
        call = onnxruntime_call if kind == "onnxruntime" else openvino_call
        bundle, session = open_bundle(Path(source)), SimpleNamespace(infer=call(model, threads))
    task, runner = task_of(bundle), BatchRunner(bundle.info, session)

    def examples(photos: list[str]) -> Examples:
        return Examples(Path(), tuple(photos), options=task.run_options)

    def predict(photos: list[str]) -> Any:
        return pipeline(photos) if photos[1:] else task.predict(runner, examples(photos))

    return predict, lambda photos: task.answers(runner, examples(photos))


def with_opencv(model: str, threads: int) -> Side:
    import cv2

    cv2.setNumThreads(threads)
    infer, is_grid = onnxruntime_call(model, threads), "fastestdet" in model
    usual, lowest = (0.65, 0.001) if is_grid else (0.5, 0.01)

    def from_grid(image: np.ndarray) -> tuple[np.ndarray, ...]:
        blob = cv2.dnn.blobFromImage(image, 1 / 255, (352, 352))
        cells = next(iter(infer({"input.1": blob}).values())).reshape(85, -1)
        centres = (np.divmod(np.arange(22 * 22), 22)[::-1] + np.tanh(cells[1:3])) / 22
        sizes = 1 / (1 + np.exp(-cells[3:5]))
        boxes = np.vstack([centres - sizes / 2, centres + sizes / 2]).T
        return boxes, cells[0] ** 0.6 * cells[5:].max(0) ** 0.4, cells[5:].argmax(0)

    def from_anchors(image: np.ndarray) -> tuple[np.ndarray, ...]:
        blob = cv2.dnn.blobFromImage(image, 1 / 128, (320, 240), (127, 127, 127), swapRB=True)
        outputs = infer({"input": blob})
        scores = outputs["scores"][0, :, 1]
        return outputs["boxes"][0].clip(0, 1), scores, np.zeros(len(scores), int)

    def detect(photo: str, threshold: float) -> np.ndarray:
        image = cv2.imread(photo)
        boxes, scores, classes = (from_grid if is_grid else from_anchors)(image)
        at = np.flatnonzero(scores > threshold)
        boxes, scores, classes = boxes[at] * (image.shape[1::-1] * 2), scores[at], classes[at]
        sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        kept = cv2.dnn.NMSBoxesBatched(sized, scores, classes, threshold, 0.45)
        return np.column_stack([boxes, scores, classes])[np.array(kept, int)[:300]]

    return (
        lambda photos: [detect(own, usual) for own in photos],
        lambda photos: [[usual, detect(own, lowest).tolist()] for own in photos],
    )


def main(kind: str, model: str, source: str, threads: str) -> None:
    is_script = kind == "opencv"
    predict, answers = (
        with_opencv(model, int(threads))
        if is_script
        else with_task(kind, model, source, int(threads))
    )
    answer_requests(predict, answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
