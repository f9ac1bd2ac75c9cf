"""Chooses the backend of each device type, and has what third parties write one with."""
