"""Arguments and Dask's configuration, turned into checked, frozen values."""
