"""The KV store: a second tier of the prefix cache, in files that outlive the worker and that workers share.

`kv_store.py` copies pages to and from the model between steps. `chunks.py` says which pages go in which file. The
threads of `reader.py` and `writer.py` do all that touches the disk, through `folder.py`.
"""
