"""What is made from files of results: summaries, figures, a web page and comparisons."""
