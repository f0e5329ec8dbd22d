"""Each task gives the loop its model, its batches and its loss."""
