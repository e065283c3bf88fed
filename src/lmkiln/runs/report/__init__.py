"""One page, which works offline, on what runs did."""
