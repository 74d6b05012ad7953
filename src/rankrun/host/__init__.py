"""Queries about this host and its processes: /proc, cgroups, the network and NVML."""
