"""Ways to look at runs: show, report, export and the demo."""
