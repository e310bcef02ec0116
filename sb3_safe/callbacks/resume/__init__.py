"""``AutoResumeCallback``: connects a model's ``learn`` with ``checkpoint.resume``."""
