"""Displays of the pool, all drawn from one snapshot of its ledger."""
