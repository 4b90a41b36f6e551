"""Tables, plots and results pages built from saved runs. No module in this package imports torch."""
