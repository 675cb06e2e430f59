"""Episodes on a Dask cluster.

Dask starts, finds, watches and connects the workers. Episodes are not Dask tasks: a task holds a thread
slot, cannot be cancelled, is run again when the worker that holds its result dies, and has no way back
to the coordinator's ledger. They go over one Dask connection to each worker, which carries calls both ways.
"""
