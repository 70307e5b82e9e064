"""Who this process is within its job, and what all other layers share."""
