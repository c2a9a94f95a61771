"""The Python interface: `so2net.load` and `so2net.Client`."""
