"""The far end of an eval: one model's best classes for every example."""

from toolkit.backends import BACKENDS, Settings
from toolkit.backends.loading import blaming_the_model, open_checked
from toolkit.bundle import Bundle
from toolkit.data import Examples
from toolkit.tasks.classify import classify


def best_classes(
    bundle: Bundle, backend_name: str, threads: int, examples: Examples, k: int
) -> list[list[int]]:
    session = open_checked(bundle, BACKENDS[backend_name], Settings(threads))
    with blaming_the_model(f"run {bundle.info.name} on {backend_name}"):
        return classify(bundle, session, examples, k).classes
