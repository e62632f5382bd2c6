"""What a training run needs around its step: batches, checkpoints and several processes."""
