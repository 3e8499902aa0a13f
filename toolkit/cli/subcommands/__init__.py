"""One click command a file. Each parses its options, calls a public function and prints."""
