"""Copies of shards in other processes, so that a commit outlives any one of them.

Every process that holds a shard is also a *keeper* of others'. At a commit, a shard's `Replicator` sends its
keepers the rows that have changed, and the commit returns only once all of them have those. So whatever
commit the workers choose to return to has reached every copy, and is among its last two, as it is for the
shard itself (`kv/table/undo.py`).

In a recovery, a shard that lacks the commit asks every keeper what it has, and reads what it needs. It sends
all its rows to a keeper that lacks them at the next commit, which follows at once. Nothing that a recovery
reads is dropped before that commit is confirmed, so another loss can only make it start over.
"""
