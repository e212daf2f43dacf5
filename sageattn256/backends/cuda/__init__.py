"""The `hopper` and `mma` backends: the kernels in csrc/."""
