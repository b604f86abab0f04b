"""One module per command. Each imports its heavy dependencies only when it runs."""
