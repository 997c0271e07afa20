"""The ledger of the loss, from gradients along the move between two probes."""
