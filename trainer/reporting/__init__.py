"""Reporting on a run, while it trains and afterwards.

During training, `recorder` writes the status and the events, and passes them on to `console` and `trackers`.
Afterwards, `summary` reads run folders back. `page` renders the summaries as HTML, with the plots of `charts`,
and `table` compares them as text.
"""
