"""The build hook that compiles the gRPC protocol, for a wheel or an editable install."""

import runpy
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileProtocol(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        compiler = runpy.run_path(str(Path(self.root, "toolkit/protocol/compiler.py")))
        compiled = compiler["descriptor_set"]()
        # Git ignores the file, so the wheel would otherwise leave it out.
        build_data["artifacts"].append(f"/{compiled.relative_to(self.root).as_posix()}")
