"""Read-only rules that explain why an agent does not learn. They serve both ``learn`` and ``report``."""
