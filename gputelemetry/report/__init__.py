"""All words and pages for people: verdicts, headlines, tickets, tables and exports."""
