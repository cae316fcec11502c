"""Recording two models, and naming the first step that goes wrong. `docs/ports.md` has the method."""
