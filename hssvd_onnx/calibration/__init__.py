"""Reading sample inputs, and learning from them how a model behaves."""
