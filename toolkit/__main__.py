"""The `toolkit` program. Its imports take long enough for a user to press Ctrl-C during them."""

import sys

try:
    from toolkit.cli.main import cli, main
except KeyboardInterrupt:
    sys.stderr.write("Interrupted.\n")
    sys.exit(130)

# Tools such as documentation generators look for the command group in the entry point's module.
__all__ = ["cli", "main"]

if __name__ == "__main__":
    main()
