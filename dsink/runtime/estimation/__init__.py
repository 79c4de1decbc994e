"""What `dsink.estimate` measures on samples of a job, and the model that turns it into the job's time."""
