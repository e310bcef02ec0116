"""The commands of ``python -m sb3_safe``, and hyperparameters from the command line."""
