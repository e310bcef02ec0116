"""Captures a function as a graph of kernels on fixed memory, and launches that graph in its place."""
