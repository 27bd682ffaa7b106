"""Row formulas as a GPU kernel."""
