"""Routing policies, one in each file.

The policy `some_name` is the class `SomeName` in `some_name.py`. Its name must be listed in
`RoutingPolicy` in core/config/settings.py, which refuses any other when the settings are loaded.
"""
