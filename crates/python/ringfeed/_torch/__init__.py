"""The torch drop-in. Importing any part of it imports torch."""
