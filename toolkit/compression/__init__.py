"""Making models smaller and faster."""
