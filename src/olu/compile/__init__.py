"""From a learner and options to programs. Nothing here knows torch, or any device."""
