"""An image's entry point, which checks the CPU, chooses the Bundles for it and runs the command.

It imports neither NumPy nor a framework, which could crash on an unsuitable CPU before the check.
"""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from toolkit.errors import ToolkitError
from toolkit.hardware import Machine, default_threads, detect, thread_settings


def refusal(machine: Machine, env: Mapping[str, str]) -> str | None:
    """Return why this image cannot give right answers on `machine`, or None if it can."""
    missing = [f for f in env.get("TOOLKIT_NEEDED_FEATURES", "").split() if f not in machine]
    info_file = Path(env.get("TOOLKIT_MODEL", "/nowhere"), "bundle.json")
    # Only a built-in model is checked here. A mounted one is checked as it is loaded.
    if info_file.is_file() and info_file.is_relative_to(Path(__file__).parents[2]):
        wanted = (json.loads(info_file.read_bytes()).get("target") or {}).get("any_features")
        if wanted and not any(flag in machine for flag in wanted):
            if "bf16" in wanted[0]:
                missing.append(f"the bf16 that its model needs ({wanted[0]})")
            else:
                missing.append(f"the VNNI that its model's 8-bit weights need ({wanted[0]})")
    if not missing:
        return None
    return (
        f"This image is for {env.get('TOOLKIT_TARGET')}, and this CPU ({machine.name}) lacks "
        f"{', '.join(missing)}.\nRun it on such a CPU, or build one for this: `toolkit build "
        "--target CAPTURE`, where CAPTURE is what `toolkit detect --save` writes here."
    )


def choose(machine: Machine, env: Mapping[str, str]) -> dict[str, str]:
    """Say which Bundle each model runs as on `machine`, and return the variables that follow.

    The server comes to the same choice when it opens a model's folder.
    """
    if not (folders := list(map(Path, filter(None, env.get("TOOLKIT_CHOICES", "").split(":"))))):
        return {}
    from toolkit.models.choices import read_choices

    first, *others = chosen = [read_choices(folder).choose(machine) for folder in folders]
    print(*chosen, sep="\n", file=sys.stderr, flush=True)
    variables = {
        name: value
        for name, value in first.choice.env.items()
        if all(own.choice.env.get(name) == value for own in others)
    }
    if others:
        return variables
    folder = folders[0] / first.choice.folder
    return variables | {
        "TOOLKIT_BACKEND": first.choice.backend,
        "TOOLKIT_MODEL": str(folder),
        "TOOLKIT_MODEL_FILE": str(folder / first.choice.model_file),
    }


def is_healthy() -> bool:
    """Return whether the server in this container is ready, with or without TLS."""
    import http.client
    import ssl

    port = int(os.environ.get("TOOLKIT_HTTP_PORT", 8998))
    # The server's certificate is for its public name, so it cannot be verified on loopback.
    unchecked = ssl._create_unverified_context()
    for host in ("127.0.0.1", "::1"):
        for connection in (
            http.client.HTTPConnection(host, port, timeout=5),
            http.client.HTTPSConnection(host, port, timeout=5, context=unchecked),
        ):
            with closing(connection), suppress(OSError, http.client.HTTPException):
                connection.request("GET", "/v2/health/ready")
                return connection.getresponse().status == 200
    return False


def main() -> int:
    if sys.argv[1:] == ["--health"]:
        return 0 if is_healthy() else 1
    machine = detect()
    if reason := refusal(machine, os.environ):
        print(f"Error: {reason}", file=sys.stderr)
        return 3
    try:
        defaults = thread_settings(default_threads(machine)) | choose(machine, os.environ)
    except ToolkitError as error:
        print(f"Error: {error.message}\n{error.hint}", file=sys.stderr)
        return error.exit_code
    expected = os.environ.get("TOOLKIT_TARGET_FEATURES", "").split()
    if missing := [flag for flag in expected if flag not in machine]:
        print(
            f"Warning: this image is for {os.environ.get('TOOLKIT_TARGET')}, and this CPU "
            f"({machine.name}) lacks {', '.join(missing)}. It runs, but on slower kernels.",
            file=sys.stderr,
        )
    command = sys.argv[1:] or ["toolkit", "--help"]
    try:
        os.execvpe(command[0], command, {**defaults, **os.environ})
    except OSError as error:
        print(
            f"Error: {command[0]} cannot be run in this image: {error.strerror}.", file=sys.stderr
        )
        return 127


if __name__ == "__main__":
    sys.exit(main())
