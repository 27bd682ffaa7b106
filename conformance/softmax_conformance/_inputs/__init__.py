"""The cases that each check runs. Sweeps catch a kind of fault under every seed; Hypothesis explores."""
