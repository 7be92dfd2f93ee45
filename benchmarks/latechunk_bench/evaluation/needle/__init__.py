"""The needle-in-a-haystack test: retrieval of one fact by document length and position."""
