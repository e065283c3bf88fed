"""Writes text with a decoder, an encoder-decoder, or an export of either."""
