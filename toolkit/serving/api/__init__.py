"""The server's HTTP and gRPC interfaces, and the service that both call."""
