"""Helpers for testing code that uses pgsdk."""
