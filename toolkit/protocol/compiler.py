"""Compiles this folder's .proto files into a descriptor set, which lies beside them.

Building or installing the package does this (scripts/hatch_build.py), so neither users nor images
need the 8 MB compiler. The build loads this file alone, so it imports only the standard library.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

_FOLDER = Path(__file__).parent


def descriptor_set(folder: Path = _FOLDER) -> Path:
    """Return the compiled file. It is named by its sources' hash, so an edit compiles it again."""
    sources = sorted(folder.glob("*.proto"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    compiled = folder / f"descriptors-{digest[:16]}.binpb"
    if not compiled.exists():
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            output = Path(scratch, compiled.name)
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--descriptor_set_out={output}"]
            command = [*protoc, "--proto_path=.", *(source.name for source in sources)]
            subprocess.run(command, cwd=folder, check=True)
            output.replace(compiled)
        for outdated in set(folder.glob("*.binpb")) - {compiled}:
            outdated.unlink(missing_ok=True)
    return compiled
