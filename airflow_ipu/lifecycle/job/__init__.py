"""What has been seen of a job, and the verdict on it."""
