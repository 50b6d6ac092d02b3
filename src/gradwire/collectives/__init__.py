"""Collective operations among workers.

`api`, `async_api` and `objects` are the public calls. Each builds an `Operation`, which a group's `engine`
pairs with its peers' operations and then runs on one of the `transports`.
"""
