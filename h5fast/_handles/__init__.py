"""What users hold: `read`, `File` and `Array`."""
