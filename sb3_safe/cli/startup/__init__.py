"""The directory that ``run`` prepends to ``PYTHONPATH``."""
