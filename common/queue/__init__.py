"""The queue in Redis: its keys, its messages and the scripts that change it."""
