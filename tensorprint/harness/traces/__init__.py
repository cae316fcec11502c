"""Recording two models, and naming the first step of the port that goes wrong.

`docs/ports.md` describes the method. The modules share these terms:

- `actual` is the port's run, and `expected` is the reference's.
- A *step* is one call of a module, one ONNX node, or one tap or dump.
- An *activation* is one distinct tensor of a run.
- A *pair* is an activation of each run. It is a *match* if it is within its tolerance, and the
  reference's side of a match is the port's side's *partner*.
- A *counterpart* is the reference's tensor that an unmatched activation should have been.
- A *twin* is the reference's step that has the same weights as a step of the port.
"""
