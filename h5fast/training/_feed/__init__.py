"""Who works on the samples, and where the batches go."""
