"""Where batches come from: record stores, Caffe's transformer, and prefetching."""
