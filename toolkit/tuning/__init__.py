"""`toolkit tune`: the fastest way to run a model within an accuracy budget."""
