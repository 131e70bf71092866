"""Run a command, on this host or over ssh."""
