"""Write the JSON Schemas of toolkit.toml and toolkit.lock, from the records that read those files.

python scripts/write_schemas.py
"""

from toolkit.projects.schemas import FOLDER, schema_texts

if __name__ == "__main__":
    for name, text in schema_texts().items():
        (FOLDER / name).write_text(text)
