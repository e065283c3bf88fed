"""Multiple-choice questions and minimal pairs: their layouts, and how a language model answers them untrained."""
