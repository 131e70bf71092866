"""Text, HTML, widget, progress, dashboard page and metrics: all drawn from one snapshot."""
