"""The stages of `optimize`, and the search for the lossy rewrites that cost the least accuracy."""
