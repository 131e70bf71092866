"""What belongs in the user's process: routing, connecting, waiting, and its environment."""
