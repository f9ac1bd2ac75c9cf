"""What a group tells of itself: records, statistics, hooks, logging and traces."""
