"""Forming a job under torchrun, mpirun, srun or DMLC. Runs in the processes that they start."""
