"""Which samples make up each batch, and how they are seeded. Pure functions, equal in every process."""
