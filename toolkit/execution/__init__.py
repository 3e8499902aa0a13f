"""Start a job and talk to it. A job is a plain, annotated function, called in another process."""
