"""One decoder, and the families that it serves."""
