"""Chooses the backend of each device type, and holds the interface for writing one."""
