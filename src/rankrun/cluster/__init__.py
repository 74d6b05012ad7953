"""Multi-node jobs: rendezvous, rank assignment, node failure detection, and the leader and follower roles."""
