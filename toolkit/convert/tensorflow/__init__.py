"""Converting models from and to TensorFlow, in the tensorflow build."""
