"""The schemas' text. It is no floor test, since an older pydantic words it otherwise."""

from toolkit.projects.schemas import FOLDER, schema_texts


def test_the_shipped_schemas_are_current():
    assert {name: (FOLDER / name).read_text() for name in schema_texts()} == schema_texts()
