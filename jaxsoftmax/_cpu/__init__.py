"""The toolkit for CPU kernels: Python that writes vector code through LLVM, called through XLA's FFI."""
