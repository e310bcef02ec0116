"""Optimized implementations of SB3's helpers, each used only while the original is unmodified."""
