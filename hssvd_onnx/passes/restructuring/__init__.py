"""Lossy rewrites that change activations, positions or whole blocks, before any rank or width is chosen."""
