"""The command line. Commands import what they need when called, so `--help` stays quick."""
