"""`fuse` is a small compiler. `pipeline.py` runs its passes in this order, and checks the result:

1. `tracing.py` runs the model once and records a `torch.fx` graph. Sizes stay symbolic (`traced_numbers.py`).
2. `in_place.py` rewrites in-place calls as plain ones, so that nodes may move.
3. `recognition.py` marks each node that is an affine map (a *step*) or a sum.
4. Rules merge steps until none applies, wherever `costs.py` says that it pays:
   `collapsing.py` in series and in parallel, `scale_folding.py` across reshapes and pools,
   and `matrix_folding.py` a convolution into a fully connected layer.
5. `in_place.py` restores the in-place calls, and `assembly.py` makes a module of the graph.

To read the code, start with `affine.py`, the algebra, which knows nothing of graphs. `nodes.py` has the `Facts`
that every pass reads and writes, and `axes.py` what a call does to a tensor's axes.
"""

from .pipeline import fuse, fuse_with_report
from .report import FusionReport

__all__ = ["FusionReport", "fuse", "fuse_with_report"]
