"""Converting models from and to TensorFlow, in the tensorflow build."""

# A frozen graph holds its weights in one protobuf message, which can be no larger than this.
MAX_FROZEN_BYTES = 2**31 - 1
