"""The relay, which copies outcomes from an app's own topic."""
