"""A read-only web app that shows a project's health, its experiments and its individuals.

No page waits for Kafka. `watcher` keeps the project's status current, `analyst` keeps each experiment's
findings current, and `pages` answers from what they hold.
"""
