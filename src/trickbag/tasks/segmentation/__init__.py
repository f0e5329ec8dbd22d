"""Semantic segmentation with an FCN."""
