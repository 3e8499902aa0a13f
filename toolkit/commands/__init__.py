"""The public functions, one in each file. The command line only wraps them."""
