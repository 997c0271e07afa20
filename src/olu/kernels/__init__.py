"""Trace a function of arrays, and run it over many of them. Nothing here knows a learner.

`graph` records arithmetic, `program` puts it in order, and `functions` reduces it to primitives.
A back end (`cpu`, `cuda`, `eager`) adds a loop and a table of those. Each loads its own library.
"""
