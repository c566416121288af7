"""The cases of `entry_points`. Each writes its input and returns the workload to time."""
