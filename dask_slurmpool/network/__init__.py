"""How nodes and clients reach the driver, and who may: routes, leases and keys."""
