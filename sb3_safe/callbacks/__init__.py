"""Sample masks, KL adaptation and resuming. Each callback is inactive until it is passed to ``learn``."""
