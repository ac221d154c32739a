"""Rewrites that change nothing but rounding."""
