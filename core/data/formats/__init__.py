"""One streaming reader per file format. Each yields records with their places, and leaves their meaning to `rows`."""
