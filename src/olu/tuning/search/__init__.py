"""What to try next: which settings, which length of run, and when to give a trial up."""
