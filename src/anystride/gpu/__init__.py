"""What the Triton kernels of all families share. Importing this package imports Triton, so it is done at first use.

`language` holds the functions that run on the device. `machine`, `tiling`, `views` and `launch` run on the host.
"""
