"""Keep finished runs, share them between processes, and tell whose they are."""
