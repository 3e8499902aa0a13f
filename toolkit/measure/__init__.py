"""Speed, accuracy, and the statistics behind both."""
