"""A queued Slurm job names its function by this path, so the path can never change."""

from lmkiln.supervisor.slurm import resume_in_job

__all__ = ["resume_in_job"]
