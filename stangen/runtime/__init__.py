"""Stan code and data to log densities, NUTS draws and generated quantities."""
