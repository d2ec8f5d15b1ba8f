"""`patch`'s rows for structure-prediction programs."""
