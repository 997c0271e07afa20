"""What is read off an optimizer's steps as they happen."""
