"""CPU kernels for the two steps of sampling that formulas cannot express."""
