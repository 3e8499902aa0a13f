"""The base of every record that a Bundle or a Result stores."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())
