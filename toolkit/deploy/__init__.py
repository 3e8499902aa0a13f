"""Build + Bundle -> Dockerfile and image; and where a job runs."""
