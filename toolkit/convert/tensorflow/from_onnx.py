"""Converting an ONNX Bundle to TensorFlow. This runs in the tensorflow build."""

from pathlib import Path

from toolkit.backends import Settings
from toolkit.backends.checks.parity import Case, read_cases, run_parity_check, write_cases
from toolkit.bundle import Bundle, seal
from toolkit.convert.importing import CONVERSION_TOLERANCE, unconvertible
from toolkit.convert.tensorflow.importer import write_saved_model
from toolkit.errors import explain, first_words
from toolkit.hardware import default_threads, detect


def to_tensorflow(bundle: Bundle, folder: Path) -> Bundle:
    from toolkit.backends.tensorflow import open_session
    from toolkit.convert.tensorflow.nodes import rebuilt
    from toolkit.graph.storage import load_model

    info = bundle.info
    try:
        definition, moved = rebuilt(load_model(bundle.model_path), info)
        inputs = tuple(
            s.model_copy(update={"shape": tuple(s.shape[axis] for axis in (0, 2, 3, 1))})
            if s.name in moved
            else s
            for s in info.inputs
        )
        converted = bundle.converted(folder, "tensorflow", inputs=inputs, channels_last=moved)
        converted.model_path.write_bytes(definition.SerializeToString())
        write_saved_model(folder, definition)
        cases = [_with_channels_last(case, moved) for case in read_cases(bundle.path)]
        found = run_parity_check(
            open_session(converted.model_path, Settings(default_threads(detect()))), cases
        )
    except Exception as error:
        raise explain(error) or unconvertible(info, first_words(error), "TensorFlow") from error
    if not found <= CONVERSION_TOLERANCE:
        cause = f"its outputs would be off by {found:.2g} of their spread"
        raise unconvertible(info, cause, "TensorFlow")
    write_cases(folder, cases)
    return seal(folder, converted.info)


def _with_channels_last(case: Case, names: tuple[str, ...]) -> Case:
    moved = {name: case.inputs[name].transpose(0, 2, 3, 1).copy() for name in names}
    return Case({**case.inputs, **moved}, case.outputs)
