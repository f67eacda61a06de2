"""Talking to Redis: connections, Sentinel, Cluster, outages and pub/sub. It knows nothing of what is stored there.

It may import only the loose modules of `common`.
"""
