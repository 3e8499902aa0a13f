"""Making models smaller and faster. `techniques` has the entry point of each technique."""
