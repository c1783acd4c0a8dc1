"""`stream-rita serve`: the HTTP service that tells an app which arm an individual is on, and takes events."""
