"""Converting an ONNX Bundle to TensorFlow. This runs in the tensorflow build."""

from pathlib import Path

from toolkit.backends import Settings
from toolkit.backends.checks.parity import Case, read_cases, require_parity, write_cases
from toolkit.backends.tensorflow import open_session
from toolkit.bundle import Bundle, seal
from toolkit.convert.importing import CONVERSION_TOLERANCE, unconvertible
from toolkit.convert.tensorflow import MAX_FROZEN_BYTES
from toolkit.convert.tensorflow.importer import write_graph
from toolkit.errors import explain, first_words
from toolkit.hardware import default_threads, detect


def to_tensorflow(bundle: Bundle, folder: Path) -> Bundle:
    """Write into `folder` the same model as a frozen graph, and check it against the original."""
    from toolkit.graph.storage import load_model, release_weights, weight_bytes

    info, model = bundle.info, load_model(bundle.model_path)
    if (size := weight_bytes(model)) > MAX_FROZEN_BYTES:
        cause = f"it has {size / 1e9:.1f} GB of weights, and a frozen graph holds at most 2 GiB"
        raise unconvertible(info, cause, "TensorFlow")

    # TensorFlow takes seconds to import, which a refusal need not wait for.
    from toolkit.convert.tensorflow.nodes import rebuild_graph

    try:
        definition, moved = rebuild_graph(model, info)
        release_weights(model)
        inputs = tuple(
            spec.model_copy(update={"shape": tuple(spec.shape[axis] for axis in (0, 2, 3, 1))})
            if spec.name in moved
            else spec
            for spec in info.inputs
        )
        converted = bundle.converted(folder, "tensorflow", inputs=inputs, channels_last=moved)
        write_graph(folder, definition)
        cases = [_with_channels_last(case, moved) for case in read_cases(bundle.path)]
        session = open_session(converted.model_path, Settings(default_threads(detect())))
        require_parity(session, cases, CONVERSION_TOLERANCE)
    except Exception as error:
        raise explain(error) or unconvertible(info, first_words(error), "TensorFlow") from error
    write_cases(folder, cases)
    return seal(folder, converted.info)


def _with_channels_last(case: Case, names: tuple[str, ...]) -> Case:
    moved = {name: case.inputs[name].transpose(0, 2, 3, 1).copy() for name in names}
    return Case({**case.inputs, **moved}, case.outputs)
