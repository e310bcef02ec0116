"""What a checkpoint holds of a run, and the decision whether it belongs to a call of ``learn``."""
