"""Small tables to try fitdoctor on. CREDITS.md, beside them, gives their sources and licences."""

from pathlib import Path

TAIPEI_HOUSES = Path(__file__).with_name("taipei_houses.csv")
"""414 house sales in New Taipei City, 2012 and 2013. The column to predict is `price`."""
