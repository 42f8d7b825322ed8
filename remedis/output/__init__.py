"""The only code that prints, writes reports or sends notifications."""
