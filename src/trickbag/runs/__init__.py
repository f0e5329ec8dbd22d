"""Trained models: what is stored about them, and how they are opened, asked and scored."""
