"""Data-parallel PPO on ``torch.distributed``."""
