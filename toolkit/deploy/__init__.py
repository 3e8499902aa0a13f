"""Dockerfiles, images and Kubernetes manifests, and the executors that run jobs."""
