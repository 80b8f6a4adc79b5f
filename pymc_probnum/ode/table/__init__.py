"""Event tables, as NONMEM reads them: from rows of doses and observations to a batch."""
