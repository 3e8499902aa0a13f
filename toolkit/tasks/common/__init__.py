"""The Task interface, and the parts that several tasks are built from."""
