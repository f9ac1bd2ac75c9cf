"""`ProcessGroup`, and the parts that make, change and end one."""
