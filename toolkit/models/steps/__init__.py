"""One module for each compression technique. `toolkit.techniques` lists them."""
