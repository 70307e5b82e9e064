"""Messages, and the mailboxes in the job's store. No other Logger code knows the store."""
