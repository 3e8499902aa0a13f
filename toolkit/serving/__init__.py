"""The inference server: one process queues and batches requests, and workers run the models."""
