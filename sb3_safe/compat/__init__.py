"""All that depends on the internals of torch and SB3: patches, private names and source fingerprints."""
