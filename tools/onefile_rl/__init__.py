"""The tools that work on runs and datasets from outside. The wheel installs them by this name."""
