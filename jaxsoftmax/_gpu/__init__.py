"""The toolkit for GPU kernels: Mosaic GPU programs for Hopper cards."""
