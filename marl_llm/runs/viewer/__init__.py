"""Recorded episodes, shown in a terminal or as a page. No code of the run is imported.

A new rollout column reaches the page by itself. To show it, add a function to `REPLY_PARTS` in
`episode.js`, and a line to `outline` in `trees.py`.
"""
