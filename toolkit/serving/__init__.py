"""The inference server: a front process that queues and batches, and a worker for each instance."""
