"""Output for the terminal, the browser and SQL. Every format escapes user-supplied text."""
