"""Which pages and recurrent states each sequence has. It works on integers, and needs no model.

`manager.py` is what the scheduler uses. Every model has the pages of `page_allocator.py`. Sliding-window layers may
also have those of `windows.py`, and recurrent layers have the slots of `states.py`.
"""
