"""Importing .tflite files in the litert build, and converting them in the tensorflow build."""
