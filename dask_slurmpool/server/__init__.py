"""The recovery loop, which keeps what exists equal to what is wanted."""
