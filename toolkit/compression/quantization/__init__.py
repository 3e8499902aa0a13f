"""int8 quantization, with a check against float and repairs."""
