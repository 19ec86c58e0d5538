"""The numbers in a training log: reading them, and writing them as plots, CSV or events."""
