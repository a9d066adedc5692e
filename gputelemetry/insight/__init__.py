"""From the job table to answers: findings for a job, and studies of a fleet."""
