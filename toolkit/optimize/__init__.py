"""Bundle -> Bundle: export and quantize. Nothing here takes a timing."""
