"""The compressed all-reduce, its kernels and its DDP hook."""
