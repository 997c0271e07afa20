"""Make, convert, save and load the state of parameters."""
