"""The only code that uses the scheduler's private parts.

`check.py` lists them and looks for each at start-up. Each use also has a contract test.
"""
