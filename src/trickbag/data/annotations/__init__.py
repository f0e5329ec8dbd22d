"""What the readers of boxes and masks share."""
