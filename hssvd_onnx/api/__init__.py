"""One module for each command. Each is also a function of the top-level package."""
