"""Start agents on nodes, talk to them, and keep what they print."""
