"""Kernel evaluation on an NVIDIA GPU, with PyTorch and Triton. Only `devices` can be imported without them."""
