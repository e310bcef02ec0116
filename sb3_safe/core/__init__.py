"""What every layer uses: faults and their wording, nested arrays, patches, and whose code a function is."""
