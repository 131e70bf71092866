"""What runs on a node. It travels there as text, so it imports nothing else of this package.

lease     holds a connection to the driver, outside any container, and returns when that ends
boot      the first Python in the container: sets the environment, then loads the modules below
warm      does the imports, once
forking   the single-threaded half of the agent, which workers are forked from
agent     its other half: obeys the driver and has one supervisor for each worker
supervisor    keeps one worker running
process   a forked worker as its Nanny sees it
worker    a forked worker from the inside
"""
