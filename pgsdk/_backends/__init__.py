"""Backends for each device type: choosing them, making them, and what third parties write."""
