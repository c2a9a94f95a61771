"""One package for each task, with its network, loss, exported graphs, manifest and metrics."""
