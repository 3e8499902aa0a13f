"""One file for each command. Each parses its options, calls a public function and prints."""
