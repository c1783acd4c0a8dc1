"""Every rule of an experiment, with no I/O."""
