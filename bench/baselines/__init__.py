"""The implementations that Tandem is compared with."""
