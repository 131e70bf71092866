"""A server outside the driver: in a process of its own on the site's host, or in a job.

At the site
    records     what is written of each pool in the home folder
    starting    starts a server, and holds what it is started with
    pools       finds, opens, lists and stops pools by their records
    standalone  the server's process
    handlers    its API, as handlers of its scheduler
    gateway     answers a driver on another computer, with the calls of `pools`

In the driver
    placement   chooses where the server runs
    access      makes the calls of `pools`, directly or through a gateway
    proxy       the server's API, called through its handlers

In both
    messages    what the handlers and the proxy send each other
    versions    the releases on which the two must agree
"""
