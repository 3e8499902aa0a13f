"""What the tests check of a command that has run."""

import json
from dataclasses import dataclass


@dataclass
class Ran:
    """The exit code and the output of a command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        """The document that it printed. It must have succeeded."""
        assert self.code == 0, self.err
        document = json.loads(self.out)
        assert document["schema"] == 1
        return document

    def refused(self, code, *phrases):
        """Assert that it ended with `code` and a proper message that has these phrases."""
        assert self.code == code, self.out + self.err
        assert "Traceback" not in self.err, self.err
        assert "Unexpected" not in self.err, self.err
        for phrase in phrases:
            assert phrase in self.err, self.err
