"""Each check is a source of cases and a judge of one case. `catalogue.py` lists them all."""
