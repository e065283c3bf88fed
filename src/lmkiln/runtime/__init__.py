"""Holds the one name that Slurm jobs queued by earlier versions still call."""
