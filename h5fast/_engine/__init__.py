"""The one way into the native core: work, and the fields that add to it."""
