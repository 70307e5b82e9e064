"""From a rank's steps to partial results, and through the job's store to the writer."""
