"""Plain data. Nothing here decides, does I/O or reads a clock."""
