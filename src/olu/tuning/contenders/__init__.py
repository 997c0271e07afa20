"""What is compared: an optimizer, its settings, and their ranges."""
