"""Decompositions: arrays in, arrays out."""
