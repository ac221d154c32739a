"""Structured pruning: lossy rewrites that remove channels and add no layer."""
