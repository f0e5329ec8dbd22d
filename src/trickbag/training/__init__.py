"""`run.py` shows a whole run from top to bottom, and the other files are its stages."""
