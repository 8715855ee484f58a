"""Plain data and its rules: what a dataset is, where its chunks lie, what a selection means."""
