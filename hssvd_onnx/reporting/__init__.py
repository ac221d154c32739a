"""Results as data, as rows of text, and as a page."""
