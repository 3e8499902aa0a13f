"""A load generator for any server of the Open Inference Protocol."""
