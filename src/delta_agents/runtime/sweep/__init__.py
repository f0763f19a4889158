"""Background work that finds tasks to run: recovery, timers, schedules and batches."""
