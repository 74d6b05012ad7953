"""Child processes that import torch on behalf of the agent and of `rankrun check`."""
