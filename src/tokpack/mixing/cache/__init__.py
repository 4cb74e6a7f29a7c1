"""The token cache, in which a corpus is tokenized once and then seen as a whole."""
