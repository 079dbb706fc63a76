"""Reading weights from checkpoints, and packing them for the kernels."""
