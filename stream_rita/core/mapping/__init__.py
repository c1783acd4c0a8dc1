"""The rules that turn an app's own events into outcomes."""
