"""A loaded model: in this process where its build imports, else in a lasting worker."""
