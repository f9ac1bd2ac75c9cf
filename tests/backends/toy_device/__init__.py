"""A simulated GPU, "toy", with an NCCL of its own. device.cpp and nccl.cpp say how strict they are.

Importing `toy_device.installed` changes torch for good, so only a process of its own may do that.
"""
