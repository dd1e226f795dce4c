"""`coach sort`: the page on which photos are sorted and outlined."""
