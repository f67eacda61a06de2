"""From a protocol's input to the sequences that workers generate: templates, tokens, images, grammars and limits.

`inputs.py` is the way in: it takes a `Conversation`, `RawPrompts` or `Texts`. This package knows no protocol, and
does not import `outputs`. It may import `syntax` and the layers below that.
"""
