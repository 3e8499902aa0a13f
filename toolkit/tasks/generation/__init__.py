"""What the tasks that generate text or transcribe speech share."""
