"""Graph optimizations that leave a float model's answers as they are."""
