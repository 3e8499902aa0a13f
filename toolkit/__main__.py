"""The `toolkit` program. It imports nothing until it is ready for Ctrl-C."""

import sys


def main() -> None:
    try:
        from toolkit.cli.main import main as run_command

        run_command()
    except KeyboardInterrupt:
        sys.stderr.write("Interrupted.\n")
        sys.exit(130)


if __name__ == "__main__":
    main()
