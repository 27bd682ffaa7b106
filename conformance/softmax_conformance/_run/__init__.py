"""Runs the checks on a target, and shrinks, explains and stores each failure. Start at `suite.py`."""
