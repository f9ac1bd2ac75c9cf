"""Reads what ranks have recorded: their status, their trace files, and who waits for whom."""
