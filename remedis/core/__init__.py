"""Plain values and helpers that every layer uses: results, options, units, text, errors and files."""
