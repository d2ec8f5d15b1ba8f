"""Whole layers of structure-prediction models, composed from the other families."""
