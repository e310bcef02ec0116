"""One module for each place where a fault can enter. Each checks one thing and reports to ``Health``."""
