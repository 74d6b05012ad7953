"""`rankrun check`: tests one node, or all the nodes of a multi-node job, before a launch."""
