"""The network architectures, and the features that they read."""
