"""Lets torch's training stack run on our groups, with no default group.

`process_group` has the public class, which gives each group an `adapter` that listens to its
changes. `world` answers torch's questions about groups, and `mesh`, `replicas`, `checkpoint`
and `batches` wrap a few of torch's functions. `patches` installs all of that, and removes it with
the last group.
"""
