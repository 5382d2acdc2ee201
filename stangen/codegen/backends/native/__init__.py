"""The backend for stock Stan, vectorized over all subjects."""
