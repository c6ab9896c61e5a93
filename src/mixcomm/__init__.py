"""A communication runtime for distributed deep learning."""
