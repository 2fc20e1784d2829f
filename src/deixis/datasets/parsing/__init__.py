"""The intermediate representation that format readers produce, and its validation."""
