"""How models write their thinking, their text and their tool calls, as data.

`prompts` learns it from a chat template and builds grammars from it, and `outputs` parses by it. It imports neither.
"""
