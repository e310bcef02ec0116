"""Replay buffers, and the check that one fits in memory."""
