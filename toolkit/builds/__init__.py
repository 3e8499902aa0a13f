"""Describing and installing framework builds."""

from toolkit.builds.catalog import Build

__all__ = ["Build"]
