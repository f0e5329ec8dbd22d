"""Train an accurate CNN from a folder of images."""
