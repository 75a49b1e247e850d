"""ipamctl's options and printing. Commands import heavy modules late, so that it starts fast."""
