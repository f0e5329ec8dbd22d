"""From files to batches: layouts, the decoder, the split, the cache and the sampler."""
