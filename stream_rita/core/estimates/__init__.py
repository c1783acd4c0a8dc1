"""The statistics behind the report and the forecast."""
