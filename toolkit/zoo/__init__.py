"""Names and files -> Bundles, by chaining export and optimize jobs; and the store."""
