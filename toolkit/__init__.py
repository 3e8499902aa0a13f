"""Find the fastest accurate way to run a model on a CPU."""

__version__ = "0.1.0"
