"""Reading sample inputs, checking them against the model, and holding some out."""
