"""Errors, deadlines, threads and the other parts that every layer uses."""
