"""The scans' CPU kernels."""
