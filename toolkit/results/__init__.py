"""The Results that commands return and save, their statistics, and comparing two of them."""
