"""From a request, a survey of the data and measurements of the machine to a frozen recipe and a model spec.

`plan.py` is the function, and each task's `defaults.py` holds the rules that it calls. Without --time nothing is
measured, so a run repeats exactly.
"""
