"""The import path of the Ray Serve application, which deployments name."""
