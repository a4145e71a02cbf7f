"""Views, checks, compilation and launches. Private: nothing here is public API."""
