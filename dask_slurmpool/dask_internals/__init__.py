"""The only code that reads or changes the scheduler's internals. Each use has a contract test."""
