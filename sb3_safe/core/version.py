"""The package's version, which ``setup.cfg`` reads and saved models record."""

__version__ = "0.3.0"
