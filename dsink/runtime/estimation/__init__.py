"""What `dsink.estimate` learns by running small jobs that are drawn from a large one."""
