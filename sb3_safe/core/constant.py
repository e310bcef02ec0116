"""A marker for arguments that a captured graph treats as opaque."""


class Constant:
    """The base of objects that a captured function may be given, and whose contents only its eager nodes read."""
