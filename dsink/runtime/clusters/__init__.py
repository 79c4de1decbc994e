"""Starting a Dask cluster, or connecting to one that is running."""
