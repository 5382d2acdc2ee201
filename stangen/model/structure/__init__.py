"""The structure of the derivatives: linear blocks, switches, signs and the solver kind."""
