"""TensorFlow with AMD's ZenDNN plugin, which it loads where the build has turned it on."""

from toolkit.backends import Activity, Tensors
from toolkit.backends.tensorflow import TensorflowSession, open_session, operator_seconds

__all__ = ["activity", "open_session", "operator_seconds"]


def activity(session: TensorflowSession, inputs: Tensors) -> Activity:
    return Activity.of("ZenDNN", session.count("_Zen", inputs))
