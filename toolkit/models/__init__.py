"""Finding a model by its name or path, and preparing its Bundles in the store."""
