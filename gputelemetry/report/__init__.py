"""Results for people: verdicts, tables and progress."""
