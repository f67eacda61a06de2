"""The HTTP side: requests become jobs, and token logs become replies."""
