"""Unsupervised error detection. `engine` runs the detectors of `base.DETECTOR_REGISTRY`, and `state` stores them."""
