"""Measuring how far a model's outputs have moved from the original's, without labels."""
