"""What every layer needs: errors, threads, text, and all that differs by platform."""
