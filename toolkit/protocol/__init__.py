"""The Open Inference Protocol's forms, which the server and the load generator share."""
