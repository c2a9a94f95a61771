"""The command line: its commands, and what they print and save."""
