"""`tune --kube`: timing the accurate candidates on each kind of node in a cluster."""
