"""The answers of Windows. Only Windows can import these modules."""
