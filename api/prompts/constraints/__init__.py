"""Writes the grammar of a turn, from the model's syntax and the request's tools and format, in llguidance's Lark."""
