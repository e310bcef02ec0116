"""One update for each algorithm: a batch in, named metrics out. Each stands in for one ``train`` of SB3's."""
